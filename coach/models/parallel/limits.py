"""Which meshes a model can be split over, from its modules alone."""

from dataclasses import dataclass

from transformers import PreTrainedModel

from coach.config.strategy import Mesh
from coach.errors import CoachError
from coach.models import families
from coach.models.parallel import pipeline, tensor


@dataclass(frozen=True)
class MeshLimits:
    """What one model takes."""

    family: str
    packs: bool
    tensor_sizes: tuple[int, ...]
    most_stages: int

    @classmethod
    def of(cls, model: PreTrainedModel, plain_head: bool = True) -> "MeshLimits":
        """Its weights may be on the meta device."""
        packs = families.packs(model.config)
        weights = (tensor.sizes_for(model), pipeline.most_stages(model)) if plain_head else ((1,), 1)
        return cls(model.config.model_type, packs, *weights)

    def usable(self, mesh: Mesh) -> Mesh:
        """`mesh` without the axes that the model cannot use. Along those, a frozen model's ranks repeat its work."""
        return Mesh(
            mesh.context if self.packs else 1,
            mesh.tensor if mesh.tensor in self.tensor_sizes else 1,
            mesh.pipeline if mesh.pipeline <= self.most_stages else 1,
        )

    def check(self, mesh: Mesh, role: str) -> None:
        """Refuse a `mesh` that it cannot use in full, and name one that it can."""
        if (usable := self.usable(mesh)) == mesh:
            return
        if not self.packs:
            problem = "takes the padded path, on which it is not split"
        elif usable.tensor != mesh.tensor:
            sizes = ", ".join(map(str, self.tensor_sizes[1:]))
            problem = f"takes a tensor_parallel of {sizes}, by its heads and experts"
            problem = problem if sizes else "has no plan for tensor_parallel that divides its heads and experts"
        elif self.most_stages == 1:
            problem = "has no plan for pipeline_parallel, or one layer"
        else:
            problem = f"has {self.most_stages} layers, too few for {mesh.pipeline} stages"
        tensor_size = max(size for size in self.tensor_sizes if not mesh.tensor % size)
        stages = max(size for size in range(1, self.most_stages + 1) if not mesh.pipeline % size)
        instead = Mesh(usable.context, tensor_size, stages).flags() or "none of these settings"
        raise CoachError(f"the {role}, a {self.family} model, {problem}. It works with {instead}")
