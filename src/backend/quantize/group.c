#include "backend/quantize/group.h"

#include "base/arith.h"

#include <math.h>
#include <string.h>

/* Four lanes, which every CPU has, so that sums have one order. */
typedef float four __attribute__((vector_size(16)));
typedef int32_t mask __attribute__((vector_size(16)));

static const float ROUNDER = 0x1.8p23F; /* adding it leaves no fraction */
static const float NEGLIGIBLE = 1e-12F; /* far below the least step that a half holds */

static inline four load(const float *from)
{
    four value;
    memcpy(&value, from, sizeof value);
    return value;
}

static inline float total(four lanes)
{
    return (lanes[0] + lanes[2]) + (lanes[1] + lanes[3]);
}

static inline four replace(four value, mask where, float with)
{
    return (four)(((mask)value & ~where) | ((mask)(four){with, with, with, with} & where));
}

void group_init(struct group *group, const float *weights, unsigned length, int lowest, int highest)
{
    *group = (struct group){weights, length, (float)lowest, .highest = (float)highest};
    float squares = 0;
    for (unsigned i = 0; i < length; i++) {
        group->least = MIN(group->least, weights[i]);
        group->most = MAX(group->most, weights[i]);
        squares += weights[i] * weights[i];
    }
    float inverse_size = 1 / (sqrtf(squares / (float)length) + NEGLIGIBLE);
    for (unsigned i = 0; i < length; i++) {
        group->importances[i] = 1 + fabsf(weights[i]) * inverse_size;
        group->importance += group->importances[i];
        group->weight_sum += group->importances[i] * weights[i];
    }
}

static inline float inverse_of(float step)
{
    return fabsf(step) > NEGLIGIBLE ? 1 / step : 0;
}

static inline four nearest(const struct group *group, four weights, float base, float inverse_step)
{
    four levels = (weights + base) * inverse_step;
    levels = replace(levels, levels < group->lowest, group->lowest);
    return (replace(levels, levels > group->highest, group->highest) + ROUNDER) - ROUNDER;
}

/* All that least squares needs to know of a choice of levels. Each term is multiplied by its importance. */
struct moments {
    float levels, squares, products;
};

static struct moments measure(const struct group *group, struct grid grid)
{
    float inverse_step = inverse_of(grid.step);
    four levels = {0}, squares = {0}, products = {0};
    for (unsigned i = 0; i < group->length; i += 4) {
        four weights = load(group->weights + i), level = nearest(group, weights, grid.base, inverse_step);
        four counted = level * load(group->importances + i);
        levels += counted;
        squares += counted * level;
        products += counted * weights;
    }
    return (struct moments){total(levels), total(squares), total(products)};
}

static float error_of(const struct group *group, struct moments m, struct grid grid)
{
    return grid.step * (grid.step * m.squares - 2 * (m.products + grid.base * m.levels)) +
           grid.base * (grid.base * group->importance + 2 * group->weight_sum);
}

float group_error(const struct group *group, struct grid grid)
{
    return error_of(group, measure(group, grid), grid);
}

void group_round(const struct group *group, struct grid grid, uint8_t *codes)
{
    float inverse_step = inverse_of(grid.step);
    for (unsigned i = 0; i < group->length; i += 4) {
        four levels = nearest(group, load(group->weights + i), grid.base, inverse_step) - group->lowest;
        for (unsigned lane = 0; lane < 4; lane++)
            codes[i + lane] = (uint8_t)levels[lane];
    }
}

struct fit {
    struct grid grid;
    float error;
};

/* Rounds to a trial grid, solves for the grid that suits those levels, and keeps that if it is the best. */
static void attempt(const struct group *group, struct grid trial, struct fit *best)
{
    struct moments m = measure(group, trial);
    if (m.squares == 0)
        return;
    struct grid grid = {m.products / m.squares, 0};
    float spread = group->importance * m.squares - m.levels * m.levels;
    if (group->lowest == 0 && spread >= 1) {
        float step = (group->importance * m.products - m.levels * group->weight_sum) / spread;
        float base = (step * m.levels - group->weight_sum) / group->importance;
        if (base > 0)
            grid = (struct grid){step, base};
    }
    float error = error_of(group, m, grid);
    if (error < best->error && (group->lowest < 0 || grid.step >= 0))
        *best = (struct fit){grid, error};
}

/* The weight of largest magnitude goes on or near the lowest level, since that side has one level more. */
struct grid group_fit_step(const struct group *group)
{
    float extreme = -group->least > group->most ? group->least : group->most;
    struct fit best = {0};
    for (int shift = -3; shift <= 10; shift++)
        attempt(group, (struct grid){extreme / (group->lowest + 0.25F * (float)shift), 0}, &best);
    return best.grid;
}

/* Each end of the weights' range goes on or near the outermost level. */
struct grid group_fit_grid(const struct group *group)
{
    static const float overhangs[] = {-0.4F, 0, 0.3F, 0.6F}; /* in steps */
    float range = group->most - group->least;
    struct grid plain = {range / group->highest, -group->least};
    struct fit best = {plain, group_error(group, plain)};
    for (size_t low = 0; low < COUNT_OF(overhangs); low++) {
        for (size_t high = 0; high < COUNT_OF(overhangs); high++) {
            float step = range / (group->highest + overhangs[low] + overhangs[high]);
            attempt(group, (struct grid){step, -group->least - overhangs[low] * step}, &best);
        }
    }
    attempt(group, best.grid, &best);
    return best.grid;
}
