"""One parameter's state, and the store that holds an optimizer's."""
