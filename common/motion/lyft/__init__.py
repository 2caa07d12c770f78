"""The Lyft dataset's own formats and rules: zarrs, the map, masks, selection and metrics."""
