/* The ceilings of a GPU's memory, by the bytes that a large copy reads and writes, and of its link. */
#include "base/os/os.h"
#include "plan/probe/ceilings.h"

#include <math.h>

/* A brief measurement takes a shorter span, since mapping it would use up the time. */
#define SPAN_BYTES_A_SECOND (8.0 * GIB)

enum { SENT_LIMIT = 256 * MIB };

static double time_copy(struct device *device, buffer *memory, uint64_t bytes)
{
    device_finish(device);
    double start = os_seconds();
    device->copy(device, memory, buffer_at(memory, bytes / 2), bytes / 2);
    device_finish(device);
    return (double)bytes / (os_seconds() - start);
}

static double time_sending(struct copy_queue *copies, buffer *to, const void *from, uint64_t bytes)
{
    double start = os_seconds();
    copies->send(copies, to, from, bytes);
    for (fence mark = copies->mark(copies); !copies->passed(copies, mark);)
        ;
    return (double)bytes / (os_seconds() - start);
}

bool ceilings_measure_gpu_memory(struct probe *probe, double seconds)
{
    struct device *device = probe->gpu;
    sl_ceilings *ceilings = probe->ceilings;
    uint64_t bytes = round_up((uint64_t)MIN(seconds * SPAN_BYTES_A_SECOND, GIB - 1) + 1, 2 * MIB);
    ceilings->memory_span = bytes = MIN(bytes, probe_room(device->ledger, 2 * MIB));
    uint64_t sent = MIN(MIN(bytes, SENT_LIMIT), probe_room(&probe->ledger, MIB));
    buffer *memory = device->allocate(device, bytes, probe->error);
    void *host = memory ? ledger_map(&probe->ledger, sent, probe->error) : NULL;
    if (host) {
        device->copies->pin(device->copies, host, sent);
        double deadline = os_seconds() + seconds;
        do {
            ceilings->memory = fmax(ceilings->memory, time_copy(device, memory, bytes));
            ceilings->link = fmax(ceilings->link, time_sending(device->copies, memory, host, sent));
        } while (os_seconds() < deadline);
        device->copies->unpin(device->copies, host);
    }
    ledger_unmap(&probe->ledger, host, sent);
    device->release(device, memory, bytes);
    return host && device->check(device, probe->error);
}
