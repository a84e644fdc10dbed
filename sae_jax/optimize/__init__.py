"""One L-BFGS loop and one minibatch loop, both resumable."""
