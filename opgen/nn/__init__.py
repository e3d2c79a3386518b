"""PyTorch modules over the library's ops. Each loads the `state_dict` of its namesake in `torch.nn`, and the reverse.

Importing this imports PyTorch.
"""

from opgen.nn.dense import Dense
from opgen.nn.dropouts import AlphaDropout, Dropout, Dropout1d, Dropout2d, Dropout3d
from opgen.nn.norms import LayerNorm, RMSNorm
from opgen.nn.recurrent import GRU, LSTM, RNN

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "AlphaDropout",
    "Dense",
    "Dropout",
    "Dropout1d",
    "Dropout2d",
    "Dropout3d",
    "LayerNorm",
    "RMSNorm",
]
