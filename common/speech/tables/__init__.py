"""Tables of clips: their columns, segments and copies, and the rows that are left out."""
