"""A bank on recordings that are not one whole sequence: several, or a beginning."""
