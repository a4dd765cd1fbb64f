"""The steps from a video's requests to its finished samples. `row.stages_for` lists them."""
