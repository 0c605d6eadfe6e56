"""Pillow's operations on `Images`. Each changes its images in place, and draws nothing.

An amount is a number, or an array with one for each image. Stages and rules are built on these.
"""
