#include "store/expert_table.h"

#include "base/error.h"

#include <stdlib.h>

/* Up to this many changes are written one by one, which costs no trip to the host's memory. */
enum { FEW_CHANGES = 6 };

uint64_t expert_table_bytes(const struct weight_index *weights)
{
    return weights->experts.count * sizeof(struct loaded_expert);
}

bool expert_table_init(struct expert_table *table, const struct weight_index *weights, struct device *device,
                       sl_error *error)
{
    *table = (struct expert_table){device, weights->group_size, (uint32_t)weights->experts.count, .epoch = 1};
    table->listed = allocate(table->count, sizeof *table->listed, error);
    table->entries = allocate(table->group_size, sizeof *table->entries, error);
    table->exposed_in = allocate(weight_index_groups(weights), sizeof *table->exposed_in, error);
    if (!table->listed || !table->entries || !table->exposed_in)
        return false;
    if (!device->caps.own_memory || !table->count)
        return true;
    table->memory = device->allocate(device, expert_table_bytes(weights), error);
    return table->memory != NULL;
}

void expert_table_free(struct expert_table *table)
{
    if (table->memory)
        table->device->release(table->device, table->memory, table->count * sizeof(struct loaded_expert));
    free(table->listed);
    free(table->entries);
    free(table->exposed_in);
}

const buffer *expert_table_update(struct expert_table *table, const struct weight_index *weights,
                                  uint32_t group, const buffer *const *places)
{
    struct device *device = table->device;
    uint32_t first = group * table->group_size, changes = 0;
    buffer *part = buffer_at(table->memory, first * sizeof *table->entries);
    for (uint32_t i = 0; i < table->group_size; i++)
        changes += places[i] != table->listed[first + i];
    for (uint32_t i = 0; changes && i < table->group_size; i++) {
        if (changes <= FEW_CHANGES && places[i] == table->listed[first + i])
            continue;
        table->listed[first + i] = places[i];
        table->entries[i] = places[i] ? expert_at(weights, first + i, places[i]) : (struct loaded_expert){0};
        if (changes <= FEW_CHANGES)
            device->write(device, buffer_at(part, i * sizeof *table->entries), &table->entries[i],
                          sizeof *table->entries);
    }
    if (changes > FEW_CHANGES)
        device->write(device, part, table->entries, table->group_size * sizeof *table->entries);
    table->exposed_in[group] = table->epoch;
    return part;
}

void expert_table_withdraw(struct expert_table *table, uint32_t expert)
{
    if (!table->listed[expert] || table->exposed_in[expert / table->group_size] != table->epoch)
        return;
    device_finish(table->device);
    expert_table_settle(table);
}
