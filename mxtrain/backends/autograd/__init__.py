"""The backend that calls a Gluon block as it is, under `mx.autograd`."""
