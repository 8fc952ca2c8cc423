"""Who belongs to the mesh, and which part of the FFN each worker holds."""
