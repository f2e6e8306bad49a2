"""The tier that computes, behind one small interface."""
