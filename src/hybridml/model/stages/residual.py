"""The residual stage: a learner's correction of what the physics leaves."""

from hybridml.model.coupling import Coupling
from hybridml.model.stages.base import TargetStage
from hybridml.model.stages.batch import Batch


class ResidualCorrection(TargetStage, tag="residual_correction"):
    coupling: Coupling

    def forward(self, batch: Batch) -> None:
        if batch.corrects:
            output = batch.outputs[self.target_index]
            output.members = self.coupling(batch.features, output.base, batch.values)
