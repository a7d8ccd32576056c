#include "mock_source.h"

#include "base/error.h"
#include "support.h"

#include <string.h>

static void start(struct source *source, struct file_range range, buffer *to,
                  struct io_completion *completion)
{
    struct mock_source *mock = (struct mock_source *)source;
    assert_true(source->in_flight < COUNT_OF(mock->transfers));
    assert_true(range.offset + range.bytes <= mock->file_size && (uintptr_t)to % ALIGNMENT == 0);
    memset(to, 0xff, range_span(range));
    mock->transfers[source->in_flight].range = range;
    mock->transfers[source->in_flight].to = cpu_memory(to);
    mock->transfers[source->in_flight].completion = completion;
    mock->transfers[source->in_flight++].fails = ++mock->started == mock->failing;
    source->bytes_requested += range_span(range);
    completion->pending++;
}

static void end_one(struct source *source)
{
    struct mock_source *mock = (struct mock_source *)source;
    assert_int_not_equal(source->in_flight, 0);
    size_t i = random_next(&mock->seed) % MAX(source->in_flight, 1);
    struct file_range range = mock->transfers[i].range;
    mock->transfers[i].completion->pending--;
    if (mock->transfers[i].fails)
        mock->transfers[i].completion->failure = 1;
    else
        memcpy(mock->transfers[i].to + range_lead(range), mock->file + range.offset, range.bytes);
    mock->transfers[i] = mock->transfers[--source->in_flight];
}

static void end_some(struct source *source)
{
    while (source->in_flight && random_next(&((struct mock_source *)source)->seed) % 4 == 0)
        end_one(source);
}

static void explain(struct source *source, const struct io_completion *failed, sl_error *error)
{
    (void)source, (void)failed;
    error_set(error, SL_ERROR_IO, "injected");
}

void mock_source_init(struct mock_source *mock, const void *file, uint64_t size)
{
    *mock =
        (struct mock_source){{"mock", .start = start, .poll = end_some, .wait = end_one, .explain = explain},
                             file,
                             .file_size = size};
}
