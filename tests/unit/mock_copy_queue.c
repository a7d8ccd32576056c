#include "mock_copy_queue.h"

#include "base/arith.h"
#include "support.h"

#include <string.h>

static buffer *pin(struct copy_queue *copies, void *memory, uint64_t bytes)
{
    (void)bytes;
    ((struct mock_copy_queue *)copies)->pins++;
    return memory;
}

static void unpin(struct copy_queue *copies, void *memory)
{
    (void)memory;
    ((struct mock_copy_queue *)copies)->pins--;
}

static void send_later(struct copy_queue *copies, buffer *to, const void *from, uint64_t bytes)
{
    struct mock_copy_queue *mock = (struct mock_copy_queue *)copies;
    assert_true(mock->count - mock->done < COUNT_OF(mock->transfers));
    size_t i = mock->count++ % COUNT_OF(mock->transfers);
    mock->transfers[i].to = to;
    mock->transfers[i].from = from;
    mock->transfers[i].bytes = bytes;
}

static void retrieve_later(struct copy_queue *copies, void *to, const buffer *from, uint64_t bytes)
{
    send_later(copies, to, from, bytes);
}

static fence mark(struct copy_queue *copies)
{
    return ((struct mock_copy_queue *)copies)->count;
}

static bool passed(struct copy_queue *copies, fence wanted)
{
    struct mock_copy_queue *mock = (struct mock_copy_queue *)copies;
    for (; mock->done < mock->count && random_next(&mock->seed) % 4 == 0; mock->done++) {
        size_t i = mock->done % COUNT_OF(mock->transfers);
        memcpy(mock->transfers[i].to, mock->transfers[i].from, mock->transfers[i].bytes);
    }
    return mock->done >= wanted;
}

void mock_copy_queue_init(struct mock_copy_queue *mock)
{
    *mock = (struct mock_copy_queue){.copies = {.pin = pin,
                                                .unpin = unpin,
                                                .send = send_later,
                                                .retrieve = retrieve_later,
                                                .mark = mark,
                                                .passed = passed,
                                                .rate = 1e7}};
}
