"""The `Recipe` interface and the one trainer that runs every recipe."""
