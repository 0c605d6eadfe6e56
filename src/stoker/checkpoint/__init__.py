"""Which epoch is running, how far it has got, and saving and loading that.

`epoch_manager` begins each epoch, with the number that `epoch_counter` gives, and returns its
`progress`. `save_load` turns the progress of the iterator that `open_iterators` chooses into a
state, and hands a loaded state to the manager. `state_format` defines what is stored, and checks
that it fits a loader.
"""
