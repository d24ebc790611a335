"""The kinds of call, a file each. `advance` hands a call to its kind and stores what comes back."""
