"""What each statement of a notebook read and wrote, for `common.kernel`."""
