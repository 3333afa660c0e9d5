"""Networks whose dispersion depends on the state.

The noise of each observable unit is multiplied by a factor, which `curves` give as a
function of the observable units at the frame that the step leaves. `paths` weighs steps
by those factors, `step` learns the drift from the result, and `model` joins the parts.
"""
