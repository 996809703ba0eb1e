/* Laying out a new model in its fabric. */
#ifndef SIM_CONTROL_LAYOUT_H
#define SIM_CONTROL_LAYOUT_H

#include "device/model.h"

/* Whether the model has room for what the configuration asks. */
bool sim_layout_fits(const struct srdlab_config *config);
/* Fills in a zeroed model, and with it the size that the fabric's file must have. */
void sim_layout_model(struct model *model, const struct srdlab_config *config);

#endif
