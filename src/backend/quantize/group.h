/* Finding the evenly spaced levels that suit a few neighbouring weights best. Best means the least squared
 * error, in which a larger weight counts for more. */
#pragma once

#include <stdint.h>

enum { GROUP_LIMIT = 32 };

/* Level n stands for the weight step * n - base. */
struct grid {
    float step, base;
};

struct group {
    const float *weights;
    unsigned length;
    float lowest, highest; /* levels */
    float least, most;     /* of the weights and zero */
    float importances[GROUP_LIMIT];
    float importance, weight_sum; /* the sums of the importances, and of the weights times those */
};

/* `length` is a multiple of 4. */
void group_init(struct group *group, const float *weights, unsigned length, int lowest, int highest);

/* With no base, for levels on both sides of zero. The step may be negative. */
struct grid group_fit_step(const struct group *group);

/* For levels from zero up. Neither the step nor the base is negative. */
struct grid group_fit_grid(const struct group *group);

/* The error of the nearest levels, less a constant of the group's. */
float group_error(const struct group *group, struct grid grid);

/* The nearest levels, counted from the lowest. */
void group_round(const struct group *group, struct grid grid, uint8_t *codes);
