/* Two devices for a test to compare. The baseline is a CPU, so a test may read its buffers in place. */
#pragma once

#include "../support.h"

#include "backend/device.h"
#include "base/arith.h"

enum { BASELINE, SUBJECT, DEVICES };

/* A device, and an arena that each test starts afresh. */
struct test_device {
    struct ledger ledger;
    struct device *device;
    buffer *arena;
    uint64_t used;
};

/* A program opens each `device`, on the ledger beside it, and then calls test_device_start. */
extern struct test_device devices[DEVICES];

void test_device_start(struct test_device *b, const sl_error *opening);

/* A group's teardown. */
int test_devices_close(void **state);

/* Empties the arena. It skips the test if the device is not open. */
struct test_device *fresh(unsigned which);

buffer *take(struct test_device *b, uint64_t bytes);
buffer *put(struct test_device *b, const void *bytes, uint64_t count, unsigned misalignment);

/* Copies weights from the host, and waits until they are there. */
struct weights put_weights(struct test_device *b, struct weights weights, unsigned misalignment);

/* A grouping for each type, so that every kind of scale and factor occurs. */
struct grouping test_grouping(enum dtype type);

/* Memory whose every byte is `byte`. With 0xff it holds NaNs, as floats and as halves. */
buffer *filled(struct test_device *b, uint64_t bytes, uint8_t byte);

/* Floats of up to 2 in magnitude. */
struct rows random_rows(struct test_device *b, uint32_t count, uint32_t width, uint64_t seed);

/* Copies whole strides to the host. The caller frees them. */
float *get(struct test_device *b, struct rows rows);
