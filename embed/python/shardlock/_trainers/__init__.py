"""TRL, ms-swift and whatever else is built on `transformers.Trainer`."""
