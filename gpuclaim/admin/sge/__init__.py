"""Installing gpuclaim on Grid Engine, checking the cell, and the load sensor."""
