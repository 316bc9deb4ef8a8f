"""The region that the training inputs occupy, and each row's distance from it."""

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

from hybridml.data.scaling import apply_log_transform
from hybridml.parts import Part
from hybridml.physics.expressions.evaluation import Values

# In ranges: a new row from the training distribution often exceeds the training extremes.
RANGE_TOLERANCE = 0.05
MAX_COORDINATE = 1e6  # in ranges; it stands for infinity, and keeps squared distances finite
SOFTMIN_TEMPERATURE = 0.01  # in squared ranges


class Domain(Part, tag="domain"):
    """The inputs within each range, near an anchor, in no hole and consistent with `relations`.

    Its n axes are the features, and then `other_inputs`, which only the mechanism reads.
    """

    logged: Tensor | None
    low: Tensor  # (n,), in the user's units
    high: Tensor
    anchors: Tensor  # (anchors, n): weighted cluster centres, or training rows if `holds_rows`
    radius: float
    other_inputs: Sequence[str] = ()
    # The linear combinations of inputs with a low training variance, (n, k), and their means, (k,).
    relations: Tensor | None = None
    relation_means: Tensor | None = None
    holds_rows: bool = True  # true of older saved models, whose anchors are training rows
    # (n,): each axis's weight in the distance to the anchors. None in older saved models, whose
    # anchors and relations set the flag but do not count in `compute_distance`.
    axis_weights: Tensor | None = None
    # A hole is an empty rectangle in two axes. Each of its 4 faces is an affine function of the
    # coordinates that is positive inside it: slopes (4, n, holes) and intercepts (4, holes).
    hole_slopes: Tensor | None = None
    hole_intercepts: Tensor | None = None

    def stack_inputs(self, features: Tensor, values: Values) -> Tensor:
        """(rows, n), in the user's units."""
        others = [values[name][None] for name in self.other_inputs]
        return torch.cat([features.T, *others]).T if others else features

    def to_coordinates(self, inputs: Tensor) -> Tensor:
        """(rows, n) → values in which the training rows span −0.5 to 0.5."""
        low = apply_log_transform(self.low, self.logged)
        high = apply_log_transform(self.high, self.logged)
        # An input that never varied gets a range of 1% of its size, or of 1 if it is zero.
        span = torch.where(high > low, high - low, torch.where(low == 0, 1, low.abs() / 100))
        return (apply_log_transform(inputs, self.logged) - (low + high) / 2) / span

    def compute_range_excess(self, coordinates: Tensor) -> Tensor:
        """How many ranges each coordinate lies outside the training rows; negative inside."""
        return coordinates.abs() - 0.5

    def compute_distance(
        self, coordinates: Tensor, axes: Tensor | None = None, smooth_from: float | None = None
    ) -> Tensor:
        """Each row's distance beyond the data in ranges, (rows,). It is at most 0 inside.

        The result is constant along each axis where the mask `axes` (n,) is false. With
        `smooth_from`, it is at least that value, and is differentiable wherever it is greater.
        """
        excess = self.compute_range_excess(coordinates)
        terms = [excess if axes is None else excess.where(axes, -1)]  # each (rows, any)
        if self.axis_weights is not None:
            points = coordinates.clamp(-MAX_COORDINATE, MAX_COORDINATE)
            if len(self.anchors):
                weights = self.axis_weights if axes is None else self.axis_weights * axes
                distance = self._compute_anchor_distance(points, weights, smooth_from is not None)
                terms.append(distance[:, None] - self.radius)
            if self.hole_slopes is not None:
                terms.append(self.compute_hole_depths(points, axes, smooth_from))
            if self.relations is not None and axes is None:
                terms.append(self._compute_relation_distance(points)[:, None])
        if smooth_from is None:
            return reduce(torch.maximum, (term.amax(1) for term in terms))
        # A maximum is not differentiable where two terms are equal, and a norm is.
        squares = ((term - smooth_from).clamp(min=0).square().sum(1) for term in terms)
        return smooth_from + (reduce(torch.add, squares) + 1e-20).sqrt()

    def contains(
        self, coordinates: Tensor, distance: Tensor, squared_mahalanobis: Tensor
    ) -> Tensor:
        """The domain flag, (rows,), given the two distances that this class computes."""
        inside = (distance <= RANGE_TOLERANCE) & (squared_mahalanobis <= 1)
        if self.axis_weights is not None or not len(self.anchors):
            return inside
        return inside & (self._compute_anchor_distance(coordinates.float()) <= self.radius)

    def compute_hole_depths(
        self, coordinates: Tensor, axes: Tensor | None = None, smooth_from: float | None = None
    ) -> Tensor:
        """(rows, holes): the least of each hole's 4 face functions; negative outside the hole."""
        assert self.hole_slopes is not None and self.hole_intercepts is not None
        slopes, intercepts = self.hole_slopes, self.hole_intercepts
        if axes is not None:  # disable each hole that has a face on a masked axis
            enabled = slopes.abs().sum(0).where(~axes[:, None], 0).sum(0) == 0
            slopes, intercepts = slopes * enabled, intercepts.where(enabled, -1)
        faces = [
            torch.addmm(intercepts[i][:, None], slopes[i].T, coordinates.T).T for i in range(4)
        ]
        if smooth_from is None:
            return reduce(torch.minimum, faces)
        inverses = (1 / (face - smooth_from).clamp(min=1e-10).square() for face in faces)
        return smooth_from + reduce(torch.add, inverses).rsqrt()

    def _compute_anchor_distance(
        self, points: Tensor, weights: Tensor | None = None, smooth: bool = False
    ) -> Tensor:
        """The Euclidean distance to the nearest anchor, (rows,); a soft minimum if `smooth`."""
        anchors = self.anchors
        if weights is None:
            slopes, lengths = anchors, points.square().sum(1)
        else:
            # x² less the square of the part past the range, which is a term of its own.
            inside = points.clamp(-0.5, 0.5)
            squared_points = inside * (2 * points - inside)
            anchors = anchors * (weights != 0)
            slopes, lengths = anchors * weights, (weights.square()[None] @ squared_points.T)[0]
        # (anchors, rows), less |point|². With the rows last, this is three times as fast.
        squares = torch.addmm(anchors.square().sum(1)[:, None], -2 * slopes, points.T)
        minimum = squares.amin(0)
        if smooth:
            kernel = ((minimum - squares) / SOFTMIN_TEMPERATURE).exp()
            minimum = minimum - SOFTMIN_TEMPERATURE * kernel.sum(0).log()
        return (minimum + lengths).clamp(min=1e-20).sqrt()

    def _compute_relation_distance(self, coordinates: Tensor) -> Tensor:
        """The radial distance in ranges beyond the ellipsoid of `relations`, (rows,); 0 inside."""
        assert self.relations is not None
        squares = self.compute_relation_deviations(coordinates).square()
        length = ((squares / self.relations.square().sum(0)).sum(1) + 1e-20).sqrt()
        return length * (1 - squares.sum(1).clamp(min=1).rsqrt())

    def compute_relation_deviations(self, coordinates: Tensor) -> Tensor:
        """(rows, k): the deviation from each relation. The domain ends at a norm of 1."""
        assert self.relations is not None and self.relation_means is not None
        return (self.relations.T @ coordinates.T).T - self.relation_means

    def compute_squared_mahalanobis(self, coordinates: Tensor) -> Tensor:
        """The squared Mahalanobis distance along `relations`, (rows,). The domain ends at 1."""
        if self.relations is None:
            return torch.zeros_like(coordinates[:, 0])
        return self.compute_relation_deviations(coordinates).square().sum(1)

    def compute_contributions(self, coordinates: Tensor) -> Tensor:
        """Each input's contribution to the Mahalanobis distance, (rows, n), in standard errors."""
        assert self.relations is not None
        loading_norms = self.relations.norm(dim=1)
        gradients = self.compute_relation_deviations(coordinates) @ self.relations.T
        # The added term damps inputs whose loadings on the relations are only sampling noise.
        return gradients.abs() / (loading_norms + loading_norms.max() / 5)
