"""The inside of Chain: its servers, the choice of a route, and the replay after a loss."""
