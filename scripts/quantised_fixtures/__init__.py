"""The parts of make_quantised_fixtures.py: base models, the reference, and a module per format."""
