"""Named columns of cells, whatever they were read from. Nothing here knows a study or a model."""
