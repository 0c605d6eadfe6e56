"""Inspecting and serialising the user's objects.

`members` lists what an object holds, `references` what its code reads, and `datasets` what torch's
wrappers contain. On those rest `fingerprint`, which notices a changed dataset, `selection`, which
tells one split from another, and `comparison`, which compares batches. `serialization` turns values
into plain data, and `stateful` calls the user's own `state_dict` methods.
"""
