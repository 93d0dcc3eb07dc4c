"""One adapter for each framework, so that one suite tests every `Clipper`.

A module `on_NAME` here has a `HOST`, and is found by its name.
"""

import numpy as np

from support import paths


class Host:
    name = ""
    Clipper = None
    dtypes = ("float16", "float32", "float64")
    paths = paths.COMMON
    path = None  # the one being tested
    matrix_output_axis = 0

    def dtypes_on(self, path):
        return self.dtypes

    def parameter(self, gradient, dtype, weight):
        """A parameter from float64 or complex128 arrays. A gradient of None is absent."""
        raise NotImplementedError

    def gradient(self, parameter):
        """A parameter's gradient, as a NumPy array of any dtype that holds it exactly."""
        raise NotImplementedError

    def run(self, clipper, parameters):
        return clipper(parameters)

    def make(self, gradients, dtype="float32", weights=None):
        """Parameters with these gradients: a list for a list, and a dict for a dict."""
        if isinstance(gradients, dict):
            return dict(
                zip(gradients, self.make(list(gradients.values()), dtype, weights), strict=True)
            )
        made = []
        for index, gradient in enumerate(gradients):
            gradient = None if gradient is None else _wide(gradient)
            ones = np.ones(2) if gradient is None else np.ones_like(gradient)
            weight = ones if weights is None else _wide(weights[index])
            made.append(self.parameter(gradient, dtype, weight))
        return made

    def read(self, parameters):
        own = parameters.values() if isinstance(parameters, dict) else parameters
        return [_wide(self.gradient(parameter)) for parameter in own]

    def clip(self, clip, parameters, **options):
        return self.run(self.Clipper(clip, **options), parameters)


def _wide(values):
    return np.array(values, dtype=np.complex128 if np.iscomplexobj(values) else np.float64)
