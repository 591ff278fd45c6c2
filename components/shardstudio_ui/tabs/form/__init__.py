"""The parts that the forms of the Draw, Inpaint and Edit tabs share."""
