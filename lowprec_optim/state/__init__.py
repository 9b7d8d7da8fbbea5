"""An optimizer's state.

A `Record` is one parameter's live state, and a `StateView` shows it under torch's keys. An `Entry`
is the same state at rest, wherever it is kept. `reading` turns a dict into an entry, and `building`
turns an entry into a record. The `Store` has all the views of one optimizer.
"""
