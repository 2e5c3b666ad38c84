"""PyTorch optimizers on compiled kernels. All of them also take these keywords:

max_grad_norm
    Clip the gradients' global norm inside the step, and skip a step whose norm is not finite. The
    results are in `optimizer.grad_norm` and `optimizer.step_skipped`. `.grad` is left as it was.
master_weights
    Keep float32 weights and moments behind bfloat16 or float16 parameters.
stochastic_rounding, seed
    Keep bfloat16 alone, and round weights and moments at random so that no small update is lost.
state_bits
    8 keeps the moments in 8-bit blocks, and 8 more bits of each 16-bit weight unless `stochastic_rounding`
    is on. 32 keeps float32 state, as `master_weights` does, also when an 8-bit checkpoint is loaded.
offload
    "cpu" keeps the state on the host, with the same results. Without 8-bit state it implies `master_weights`.
offload_gradients
    With `offload`, also move each gradient to the host during backward. Needs `max_grad_norm`.
"""

from opforge.optim.adagrad import Adagrad
from opforge.optim.adam import Adam, AdamW
from opforge.optim.lamb import Lamb
from opforge.optim.lion import Lion
from opforge.optim.sgd import SGD

__all__ = ["SGD", "Adagrad", "Adam", "AdamW", "Lamb", "Lion"]
