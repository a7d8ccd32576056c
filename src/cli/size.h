/* Sizes as people write them. All units are binary: 1K, 1KB and 1KiB are 1,024 bytes. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Returned by value, so that `size_format(n).text` can be an argument of printf. */
struct size_text {
    char text[24];
};

/* For reading, such as "1.5 GiB". */
struct size_text size_format(uint64_t bytes);

/* For passing to --budget, such as "1537M". Never less than `bytes`. */
struct size_text size_format_flag(uint64_t bytes);
