"""The fused RNN cells that torch calls on any device but the CPU, for the simulated ones."""


def lstm(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    gates = input_gates + hidden_gates + (0 if input_bias is None else input_bias + hidden_bias)
    i, f, g, o = gates.chunk(4, 1)
    cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
    return o.sigmoid() * cell.tanh(), cell, gates


def gru(input_gates, hidden_gates, state, input_bias=None, hidden_bias=None):
    x = (input_gates + (0 if input_bias is None else input_bias)).chunk(3, 1)
    h = (hidden_gates + (0 if hidden_bias is None else hidden_bias)).chunk(3, 1)
    update, new = (x[1] + h[1]).sigmoid(), (x[2] + (x[0] + h[0]).sigmoid() * h[2]).tanh()
    return (1 - update) * new + update * state, new.repeat(1, 5)
