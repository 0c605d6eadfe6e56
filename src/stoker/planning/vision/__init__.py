"""Pillow's images and torchvision's transforms as kernels. Imported only when a plan meets one.

`pipeline` splits a transform into `steps`: fused runs of `stages`, and calls as written. Stages
work on `images`, which `files` reads and `lookup` turns into tensors. A `BatchPlan` drives these
through `image_maker`. A `CallPlan` hands the user's code `deferred` images, whose pixels are made
when they are first read. `probes` compares each stage with the installed transform before its use.
"""
