# mypy: allow-untyped-defs
"""Pillow's colour arithmetic, in place on four bytes a pixel: a row of `pixels` an image.

Which steps are in single precision and which in double follows Pillow, and shows in the result.
"""

import numpy as np

from stoker.kernels.jit import INT, helper, kernel, reads, u, writes

BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)

f32, f64, i32 = np.float32, np.float64, np.int32


@helper
def _luma(pixel):
    red, green, blue = pixel & 255, pixel >> 8 & 255, pixel >> 16 & 255
    return i32(i32(red * 19595 + green * 38470 + blue * 7471 + 0x8000) >> 16)


@helper
def _mix(base, value, factor, is_fused):
    if is_fused:  # In double precision the product and the sum are exact, so this rounds once.
        mixed = f32(f64(base) + f64(factor) * f64(i32(value - base)))
    else:
        mixed = f32(base) + factor * f32(i32(value - base))
    mixed = mixed if mixed > f32(0) else f32(0)
    return i32(mixed if mixed < f32(255) else f32(255))


@kernel(writes("uint32", 2))
def to_grey(pixels):
    for n in range(len(pixels)):
        for x in range(pixels.shape[1]):
            pixels[u(n), u(x)] = _luma(pixels[u(n), u(x)]) * 0x010101


@kernel(writes("uint32", 2), reads("int64"), reads("float64"), INT)
def enhance(pixels, steps, factors, is_fused):
    """Blend each image with black, its mean or its own grey, as its step says; or leave it.

    `is_fused` is whether Pillow multiplies and adds in one instruction.
    """
    size = pixels.shape[1]
    for n in range(len(pixels)):
        step, factor, flat = steps[n], f32(factors[n]), 0
        if not BRIGHTNESS <= step <= SATURATION:
            continue
        if step == CONTRAST:
            for x in range(size):
                flat += _luma(pixels[u(n), u(x)])
            flat = int(flat / size + 0.5)
        for x in range(size):
            pixel = pixels[u(n), u(x)]
            base = _luma(pixel) if step == SATURATION else i32(flat)
            red = _mix(base, i32(pixel & 255), factor, is_fused)
            green = _mix(base, i32(pixel >> 8 & 255), factor, is_fused)
            blue = _mix(base, i32(pixel >> 16 & 255), factor, is_fused)
            pixels[u(n), u(x)] = red | green << 8 | blue << 16


@kernel(writes("uint32", 2), reads("int64"), reads("float64"))
def turn_hue(pixels, steps, factors):
    """Go to 8-bit HSV and back, in the images whose step is `HUE`."""
    for n in range(len(pixels)):
        if steps[n] != HUE:
            continue
        turn = i32(factors[n] * 255)
        for x in range(pixels.shape[1]):
            pixel = pixels[u(n), u(x)]
            red, green, blue = (
                f32(i32(pixel & 255)),
                f32(i32(pixel >> 8 & 255)),
                f32(i32(pixel >> 16 & 255)),
            )
            high, low = red if red > green else green, red if red < green else green
            high, low = high if high > blue else blue, low if low < blue else blue
            # Grey has no saturation, so any divisor gives it back unchanged.
            span = high - low if high > low else f32(1)
            r, g, b = (high - red) / span, (high - green) / span, (high - blue) / span
            other = f32(2.0 + r - b) if green == high else f32(4.0 + g - r)
            circle = f64(b - g if red == high else other) * (1 / 6) + 1.0
            hue = i32(f64(f32(circle - 1.0 if circle >= 1.0 else circle)) * 255.0)
            saturation = i32(f64((high - low) / (high if high > low else f32(1))) * 255.0)

            # These round as Pillow's doubles do, for each of the 256 hues and saturations.
            sixths = f32(i32(hue + turn & 255)) * f32(6)
            sector = i32(sixths / f32(255))
            part, depth = (sixths - f32(sector) * f32(255)) / f32(255), f32(saturation) / f32(255)
            v = i32(high)
            p = i32(high * (1.0 - depth) + 0.5)
            q = i32(high * (1.0 - depth * part) + 0.5)
            t = i32(high * (1.0 - depth * (1.0 - part)) + 0.5)
            pixel = v | t << 8 | p << 16
            pixel = q | v << 8 | p << 16 if sector == 1 else pixel
            pixel = p | v << 8 | t << 16 if sector == 2 else pixel
            pixel = p | q << 8 | v << 16 if sector == 3 else pixel
            pixel = t | p << 8 | v << 16 if sector == 4 else pixel
            pixels[u(n), u(x)] = v | p << 8 | q << 16 if sector == 5 else pixel


@kernel(reads("uint8", 2), writes("uint8", 2), reads("float64"), INT)
def blend(bases, values, factors, is_fused):
    """Moves each byte of `values` from its base by its image's factor, as `Image.blend` does."""
    for n in range(len(values)):
        factor = f32(factors[n])
        for x in range(values.shape[1]):
            mixed = _mix(i32(bases[u(n), u(x)]), i32(values[u(n), u(x)]), factor, is_fused)
            values[u(n), u(x)] = mixed


@kernel(writes("uint32", 2), INT, writes("uint32", 2))
def spread_levels(pixels, equalises, tables):
    """Applies `ImageOps.equalize`, or else `autocontrast`. `tables` is 3×256 of scratch."""
    size = pixels.shape[1]
    for n in range(len(pixels)):
        for place in range(3 * 256):
            tables[u(place >> 8), u(place & 255)] = 0
        for x in range(size):
            for channel in range(3):
                tables[channel, u(pixels[u(n), u(x)] >> 8 * channel & 255)] += 1
        for channel in range(3):
            low, high = 0, 255
            while not tables[channel, u(low)]:
                low += 1
            while not tables[channel, u(high)]:
                high -= 1
            step = (size - np.int64(tables[channel, u(high)])) // 255
            below, scale = step // 2, 255.0 / (high - low)
            for level in range(256):
                if equalises:
                    new = below // step if step else level
                else:
                    new = int(level * scale + -low * scale) if low < high else level
                below += np.int64(tables[channel, u(level)])
                tables[channel, u(level)] = (
                    0 if new < 0 else 255 if new > 255 else new
                ) << 8 * channel
        for x in range(size):
            pixel = pixels[u(n), u(x)]
            red, green = tables[0, u(pixel & 255)], tables[1, u(pixel >> 8 & 255)]
            pixels[u(n), u(x)] = red | green | tables[2, u(pixel >> 16 & 255)]
