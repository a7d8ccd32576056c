/* From one row's scores to its experts and their weights, on the host. */
#pragma once

#include "model/config.h"

/* For a sigmoid router: replaces the scores with their sigmoids, and writes what experts are chosen by. */
void routing_rank(const struct moe_config *config, float *scores, const float *bias, float *ranks);

/* Best first; the lower number wins a tie. */
void routing_choose(const float *ranks, uint32_t count, uint32_t *best, uint32_t wanted);

void routing_weigh(const struct moe_config *config, const float *scores, const uint32_t *choices,
                   float *weights);
