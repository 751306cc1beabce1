"""What quantising each layer costs."""

from tvm_cutlass_eval.measure.accuracy import part_errors
from tvm_cutlass_eval.quantization.model import QuantizedModel
from tvm_cutlass_eval.records.layers import LayerCost


def layer_costs(model: QuantizedModel, device: str) -> list[LayerCost]:
    """The outputs' error against fp32 with that layer alone quantised, the largest first."""
    inputs = model.example_inputs(0)
    expected = model.reference_with([], inputs, device)
    costs = [
        LayerCost(
            layer=layer.name,
            cost=max(part_errors(model, model.reference_with([layer], inputs, device), expected).values()),
        )
        for layer in model.layers
    ]
    return sorted(costs, key=lambda each: -each.cost)
