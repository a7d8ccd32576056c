/* A table of the cached experts in the device's own memory. With it the device runs the experts that a pass
 * selects at once, before the host knows which they are.
 *
 * A group's part is brought up to date just before its layer runs. From then until the device has got through
 * the layer, the group is exposed: any of its listed experts may be in use. */
#pragma once

#include "store/weight_index.h"

struct expert_table {
    struct device *device;
    uint32_t group_size, count;
    buffer *memory;                /* loaded_expert [groups, group_size] */
    const buffer **listed;         /* [groups, group_size]: where the table has each expert, or NULL */
    struct loaded_expert *entries; /* [group_size], for an update */
    uint64_t *exposed_in, epoch;   /* a group is exposed if its number there is the current epoch */
};

bool expert_table_init(struct expert_table *table, const struct weight_index *weights, struct device *device,
                       sl_error *error);
void expert_table_free(struct expert_table *table);

/* Of the device's memory. */
uint64_t expert_table_bytes(const struct weight_index *weights);

/* Lists the group's experts at `places`, [group_size], of which NULL is absent. Returns the group's part. */
const buffer *expert_table_update(struct expert_table *table, const struct weight_index *weights,
                                  uint32_t group, const buffer *const *places);

/* Call it when the device is known to be through with all earlier layers. */
static inline void expert_table_settle(struct expert_table *table)
{
    table->epoch++;
}

/* Call it before an expert's memory is overwritten. It waits for the device if that may be using it. */
void expert_table_withdraw(struct expert_table *table, uint32_t expert);
