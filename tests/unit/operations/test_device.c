#include "test_device.h"

#include "../random_weights.h"

#include <stdlib.h>

enum { ARENA_BYTES = 24 * MIB };

struct test_device devices[DEVICES] = {{.ledger.budget = 2 * GIB}, {.ledger.budget = 2 * GIB}};

void test_device_start(struct test_device *b, const sl_error *opening)
{
    sl_error error;
    assert_ok(b->device, opening);
    b->arena = b->device->allocate(b->device, ARENA_BYTES, &error);
    assert_ok(b->arena, &error);
}

int test_devices_close(void **state)
{
    (void)state;
    for (struct test_device *b = devices; b < devices + DEVICES && b->device; b++) {
        b->device->release(b->device, b->arena, ARENA_BYTES);
        b->device->close(b->device);
        b->device = NULL;
        assert_int_equal(b->ledger.used, 0);
    }
    return 0;
}

struct test_device *fresh(unsigned which)
{
    if (!devices[which].device)
        skip();
    devices[which].used = 0;
    return &devices[which];
}

buffer *take(struct test_device *b, uint64_t bytes)
{
    buffer *memory = buffer_at(b->arena, b->used);
    b->used += round_up(bytes, 64);
    assert_true(b->used <= ARENA_BYTES);
    return memory;
}

buffer *put(struct test_device *b, const void *bytes, uint64_t count, unsigned misalignment)
{
    buffer *memory = buffer_at(take(b, count + misalignment), misalignment);
    b->device->write(b->device, memory, bytes, count);
    return memory;
}

struct weights put_weights(struct test_device *b, struct weights w, unsigned misalignment)
{
    const buffer *planes[PLANES] = {w.data, w.scales.steps, w.scales.biases};
    for (enum plane plane = 0; plane < PLANES; plane++)
        if (planes[plane])
            planes[plane] = put(b, planes[plane], weights_plane_bytes(w, plane), misalignment);
    device_finish(b->device);
    return weights_in(planes, 1, w.type, w.scales.grouping, w.rows, w.columns);
}

struct grouping test_grouping(enum dtype type)
{
    if (type == DTYPE_FP8)
        return (struct grouping){SCALE_F32, 16, 128, .skipped_rows = 5};
    if (type == DTYPE_FP4)
        return (struct grouping){SCALE_E8M0, 1, .columns = 32};
    if (type == DTYPE_FP4_16)
        return (struct grouping){SCALE_E4M3, 1, 16, .factor = FACTOR_DIVIDES};
    if (dtype_is_bare(type))
        return (struct grouping){type % 3, 1, .columns = 32 << type % 2};
    return (struct grouping){.factor = type == DTYPE_NVFP4 || type == DTYPE_F8_E4M3 ? FACTOR_MULTIPLIES
                                                                                    : FACTOR_NONE};
}

buffer *filled(struct test_device *b, uint64_t bytes, uint8_t byte)
{
    void *content = memset(malloc(bytes), byte, bytes);
    buffer *memory = put(b, content, bytes, 0);
    free(content);
    return memory;
}

struct rows random_rows(struct test_device *b, uint32_t count, uint32_t width, uint64_t seed)
{
    float *values = random_floats((size_t)count * width, 2, &seed);
    struct rows rows = {put(b, values, sizeof(float) * count * width, 0), count, width, width};
    free(values);
    return rows;
}

float *get(struct test_device *b, struct rows rows)
{
    sl_error error;
    float *values = calloc(rows.count, sizeof(float) * rows.stride);
    b->device->read(b->device, values, rows.data, sizeof(float) * rows.count * rows.stride);
    assert_ok(b->device->check(b->device, &error), &error);
    return values;
}
