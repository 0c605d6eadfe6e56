"""Running tasks on workers. This package does not know what a task or a batch holds.

`protocol` has the types that the rest agree on, and `scheduler` decides which worker gets which
task. There are two executors, `threads` and `processes`. The second keeps a `worker_handle` for
each process, which runs `worker.main` and reads a `task_queue`. Each such pair shares a
`status_buffer` and `tokens`. `lifetime`, `open_files`, `os_limits` and `spawn_pickling` deal with
the operating system and the start methods.
"""
