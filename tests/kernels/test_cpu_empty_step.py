import torch

from clm_kernels.batch import Batch, Span
from clm_kernels.select import create_backend
from clm_kernels.synthetic import RandomWeights, tiny_spec


def test_cpu_runs_a_step_that_only_copies_pages():
    spec = tiny_spec()
    for kernels in "auto", "reference":
        backend = create_backend(spec, RandomWeights(spec), torch.device("cpu"), kernels)
        backend.allocate_pool(2)
        backend.forward(Batch([Span([1, 2, 3], 0, [0], 0)]))
        assert backend.forward(Batch([], page_copies=[(0, 1)])).shape == (0, spec.vocab_size)
        assert torch.equal(backend.gather([32, 33, 34]), backend.gather([0, 1, 2]))
