#include "backend/cpu/mla.h"

#include <string.h>

enum { SQUARE = 8 };

typedef uint16_t octet __attribute__((vector_size(2 * SQUARE), aligned(2), may_alias));

#ifdef __clang__
#define PICK(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define PICK(a, b, ...) __builtin_shuffle(a, b, (octet){__VA_ARGS__})
#endif

/* Riffling the top half of a square into the bottom half, three times over, transposes it. */
static inline void riffle(octet *out, const octet *in)
{
#pragma GCC unroll 4
    for (size_t i = 0; i < SQUARE / 2; i++) {
        out[2 * i] = PICK(in[i], in[i + SQUARE / 2], 0, 8, 1, 9, 2, 10, 3, 11);
        out[2 * i + 1] = PICK(in[i], in[i + SQUARE / 2], 4, 12, 5, 13, 6, 14, 7, 15);
    }
}

static void turn_halves(uint16_t *values, const uint16_t *keys, size_t width)
{
    for (size_t column = 0; column < width; column += SQUARE)
        for (size_t slot = 0; slot < PAGE_TOKENS; slot += SQUARE) {
            octet a[SQUARE], b[SQUARE];
#pragma GCC unroll 8
            for (size_t i = 0; i < SQUARE; i++)
                a[i] = *(const octet *)(keys + (column + i) * PAGE_TOKENS + slot);
            riffle(b, a);
            riffle(a, b);
            riffle(b, a);
#pragma GCC unroll 8
            for (size_t i = 0; i < SQUARE; i++)
                *(octet *)(values + (slot + i) * width + column) = b[i];
        }
}

/* As many words as a word has codes are a square. Swapping its off-diagonal quarters, then theirs, and so on,
 * transposes it. */
static inline void turn_square(uint32_t *words, unsigned bits)
{
    static const uint32_t masks[] = {0x0000ffff, 0x00ff00ff, 0x0f0f0f0f};
#pragma GCC unroll 3
    for (unsigned level = 0; level < 3; level++) {
        unsigned shift = 16 >> level, apart = shift / bits;
#pragma GCC unroll 8
        for (unsigned i = 0; i < SQUARE; i++)
            if (apart && i < 32 / bits && !(i & apart)) {
                uint32_t swapped = (words[i] ^ words[i + apart] >> shift) & masks[level];
                words[i] ^= swapped;
                words[i + apart] ^= swapped << shift;
            }
    }
}

static inline void turn_codes(uint32_t *values, const uint32_t *keys, size_t width, unsigned bits)
{
    size_t side = 32 / bits;
    for (size_t column = 0; column < width; column += side)
        for (size_t slot = 0; slot < PAGE_TOKENS; slot += side) {
            uint32_t words[SQUARE];
            memcpy(words, keys + column / side * PAGE_TOKENS + slot, side * sizeof *words);
            turn_square(words, bits);
            memcpy(values + slot / side * width + column, words, side * sizeof *words);
        }
}

void keys_as_values(uint8_t *values, const uint8_t *keys, struct kv_shape kv)
{
    if (kv.bits == 16)
        turn_halves((uint16_t *)values, (const uint16_t *)keys, kv_padded_dim(kv));
    else if (kv.bits == 8)
        turn_codes((uint32_t *)values, (const uint32_t *)keys, kv_padded_dim(kv), 8);
    else
        turn_codes((uint32_t *)values, (const uint32_t *)keys, kv_padded_dim(kv), 4);
    size_t scales = kv_code_bytes(kv);
    memcpy(values + scales, keys + scales, kv_side_bytes(kv) - scales);
}
