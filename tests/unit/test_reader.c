/* Every way of reading gives the file's bytes, or says why not. */
#include "support.h"

#include "base/file.h"
#include "base/os/disk.h"
#include "base/os/os.h"
#include "store/io/queue.h"
#include "store/io/reader.h"

#include <errno.h>
#include <linux/filter.h>
#include <linux/magic.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/vfs.h>
#include <unistd.h>

enum { FILE_BYTES = 3 * MIB + 77, READS = 300 };

static struct catalog_file make_file(const char *folder, uint8_t **bytes)
{
    uint64_t seed = 1;
    *bytes = malloc(FILE_BYTES);
    for (size_t i = 0; i < FILE_BYTES; i++)
        (*bytes)[i] = (uint8_t)random_next(&seed);
    sl_error error;
    struct catalog_file file = {.path = write_file(folder, "weights", *bytes, FILE_BYTES)};
    file.fd = file_open(file.path, &file.size, &error);
    assert_ok(file.fd >= 0, &error);
    return file;
}

/* Returns the method that was used. */
static const char *check_reader(const char *folder, struct reader_options options)
{
    sl_error error;
    uint8_t *bytes, *memory = aligned_alloc(ALIGNMENT, 8 * MIB), *to[READS];
    struct catalog_file file = make_file(folder, &bytes);
    struct source *reader = reader_open(&file, 1, options, &error);
    assert_ok(reader, &error);

    /* More than the reader holds at once. The first runs to the file's ragged end. */
    struct file_range ranges[READS];
    struct io_completion completion = {0};
    uint64_t seed = 2, used = 0;
    for (size_t i = 0; i < READS; i++) {
        ranges[i] =
            i ? (struct file_range){0, random_next(&seed) % (3 * MIB - 9000), 1 + random_next(&seed) % 9000}
              : (struct file_range){0, 5, FILE_BYTES - 5};
        to[i] = memory + used;
        used += range_span(ranges[i]);
        reader->start(reader, ranges[i], cpu_buffer(to[i]), &completion);
    }
    assert_ok(source_await(reader, &completion, &error), &error);
    for (size_t i = 0; i < READS; i++)
        assert_int_equal(memcmp(to[i] + range_lead(ranges[i]), bytes + ranges[i].offset, ranges[i].bytes), 0);
    assert_int_equal(reader->bytes_requested - used, strncmp(reader->name, "uring", 5) == 0 ? ALIGNMENT : 0);

    assert_int_equal(truncate(file.path, FILE_BYTES - 1), 0);
    reader->start(reader, ranges[0], cpu_buffer(memory), &completion);
    assert_failed(source_await(reader, &completion, &error), &error, SL_ERROR_IO, "weights became shorter");

    const char *name = reader->name;
    reader->close(reader);
    close(file.fd);
    free(file.path);
    free(memory);
    free(bytes);
    return name;
}

static void every_method_reads_the_same(void **state)
{
    static const char *const methods[] = {NULL, "uring", "threads", "uring-buffered", "threads-buffered"};
    for (size_t i = 0; i < COUNT_OF(methods); i++) {
        check_reader(*state, (struct reader_options){.method = methods[i]});
        check_reader(*state, (struct reader_options){methods[i], .rate = GIB});
    }
}

static void short_and_interrupted_reads_go_on(void **state)
{
    (void)state;
    struct io_read read = {.span = 4 * ALIGNMENT, .needed = 3 * ALIGNMENT + 1};
    assert_false(read_advance(&read, -EINTR));
    assert_false(read_advance(&read, ALIGNMENT + 5));
    assert_int_equal(read_length(&read), 3 * ALIGNMENT);
    assert_true(read_advance(&read, 2 * ALIGNMENT + 1));
    assert_int_equal(read.failure, 0);
    assert_false(read_advance(&read, 512));
    assert_false(read_advance(&read, -ECANCELED));
    assert_true(read_advance(&read, -EIO));
    assert_int_equal(read.failure, EIO);
}

struct handover {
    struct source *reader;
    uint8_t *memory;
    struct io_completion completion;
};

static void *start_and_exit(void *argument)
{
    struct handover *h = argument;
    for (uint64_t at = 0; at < 3 * MIB; at += 64 * KIB)
        h->reader->start(h->reader, (struct file_range){0, at, 64 * KIB}, cpu_buffer(h->memory + at),
                         &h->completion);
    h->reader->poll(h->reader);
    return NULL;
}

/* Reads run on after a request, and its thread may not. */
static void reads_outlive_the_thread_that_started_them(void **state)
{
    static const char *const methods[] = {"uring", "uring-buffered"};
    sl_error error;
    uint8_t *bytes;
    struct catalog_file file = make_file(*state, &bytes);
    assert_int_equal(fsync(file.fd), 0);
    for (size_t i = 0; i < 4 * COUNT_OF(methods); i++) {
        disk_drop_pages(file.fd, 0, 0);
        struct handover h = {reader_open(&file, 1, (struct reader_options){.method = methods[i % 2]}, &error),
                             .memory = os_map(3 * MIB)};
        pthread_t thread;
        assert_int_equal(pthread_create(&thread, NULL, start_and_exit, &h), 0);
        pthread_join(thread, NULL);
        assert_ok(source_await(h.reader, &h.completion, &error), &error);
        assert_int_equal(memcmp(h.memory, bytes, 3 * MIB), 0);
        h.reader->close(h.reader);
        os_unmap(h.memory, 3 * MIB);
    }
    close(file.fd);
    free(file.path);
    free(bytes);
}

static void count_notice(void *context, const char *line)
{
    *(int *)context += strstr(line, "io_uring") != NULL;
}

static long file_system;

/* Takes the C library's place, since a test cannot mount these. */
int fstatfs(int fd, struct statfs *status) /* NOLINT(readability-inconsistent-declaration-parameter-name) */
{
    (void)fd;
    *status = (struct statfs){.f_type = file_system};
    return 0;
}

static void count_wsl_notice(void *context, const char *line)
{
    *(int *)context += strstr(line, "move it to the Linux file system") != NULL;
}

static void file_systems_that_cache_or_crawl_are_known(void **state)
{
    enum { ZFS = 0x2fc12fc1 };
    static const long types[] = {ZFS, BTRFS_SUPER_MAGIC, NFS_SUPER_MAGIC, V9FS_MAGIC, EXT4_SUPER_MAGIC};
    char *path = write_file(*state, "small", "a", 1);
    int fd = file_open(path, &(uint64_t){0}, &(sl_error){0}), notices = 0;
    sl_observer observer = {sizeof observer, &notices, .notice = count_wsl_notice};
    for (size_t i = 0; i < COUNT_OF(types); i++, notices = 0) {
        file_system = types[i];
        struct direct_file file = file_open_direct(path, fd);
        assert_int_equal(file.may_cache, file_system != EXT4_SUPER_MAGIC);
        if (file.fd >= 0)
            close(file.fd);
        check_reader(*state, (struct reader_options){.observer = &observer});
        assert_int_equal(notices, file_system == V9FS_MAGIC);
    }
    close(fd);
    free(path);
}

/* As a container runtime forbids it. The filter stays for the life of this process, so this test is last. */
static void falls_back_when_io_uring_is_forbidden(void **state)
{
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_io_uring_setup, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0 ||
        prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){COUNT_OF(steps), steps}) != 0)
        skip();
    int notices = 0;
    sl_observer observer = {sizeof observer, &notices, .notice = count_notice};
    assert_memory_equal(check_reader(*state, (struct reader_options){.observer = &observer}), "threads", 7);
    assert_int_equal(notices, 1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_method_reads_the_same),
        cmocka_unit_test(short_and_interrupted_reads_go_on),
        cmocka_unit_test(reads_outlive_the_thread_that_started_them),
        cmocka_unit_test(file_systems_that_cache_or_crawl_are_known),
        cmocka_unit_test(falls_back_when_io_uring_is_forbidden),
    };
    return cmocka_run_group_tests(tests, folder_setup, folder_teardown);
}
