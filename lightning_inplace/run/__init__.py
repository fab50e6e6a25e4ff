"""The one life cycle behind every front end. It knows no framework."""
