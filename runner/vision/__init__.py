"""Networks, box operations, metrics and drawing that the built-in tasks share."""
