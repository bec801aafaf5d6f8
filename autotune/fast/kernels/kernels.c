// With Pillow's bits: resizing in two fixed-point passes, affine maps, blur and colour jitter. Also
// the lookup that ends a pipeline.
// Pixels have one byte or four, unless said otherwise. Build it without contracting floating-point operations.
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#ifdef __AVX2__
#include <immintrin.h>
#endif

enum { BITS = 22, HALF = 1 << (BITS - 1) };
enum { LANCZOS = 1, BILINEAR, BICUBIC };  // Pillow's numbers

typedef struct {
    int taps;          // an even number where the line is long enough; spare weights are zero
    int *first;        // of each output, the first input
    int32_t *weights;  // `taps` for each output
} Weights;

static double sinc(double x) { return x == 0.0 ? 1.0 : sin(x * M_PI) / (x * M_PI); }

static double weight_at(double x, int filter) {
    x = fabs(x);
    if (filter == LANCZOS) return x < 3.0 ? sinc(x) * sinc(x / 3) : 0.0;
    if (filter == BILINEAR) return x < 1.0 ? 1.0 - x : 0.0;
    if (x < 1.0) return (1.5 * x - 2.5) * x * x + 1;
    return x < 2.0 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0.0;
}

static int weigh(Weights *w, int inputs, int outputs, int filter) {
    double scale = (double)inputs / outputs, stretch = scale < 1.0 ? 1.0 : scale;
    double reach = (filter == LANCZOS ? 3.0 : filter == BICUBIC ? 2.0 : 1.0) * stretch;
    double inverse = 1.0 / stretch;
    int taps = (int)ceil(2 * reach);
    taps += taps % 2;
    for (int out = 0; out < outputs; out++) {
        double center = (out + 0.5) * scale;
        int span = (int)(center + reach + 0.5) - (int)(center - reach + 0.5);
        if (span > taps) taps += 2;
    }
    w->taps = taps = taps > inputs ? inputs : taps;
    w->first = malloc(outputs * sizeof(int));
    w->weights = calloc((size_t)outputs * taps, sizeof(int32_t));
    double *exact = malloc(taps * sizeof(double));
    int works = w->first && w->weights && exact;
    for (int out = 0; works && out < outputs; out++) {
        double center = (out + 0.5) * scale, sum = 0.0;
        int low = (int)(center - reach + 0.5), high = (int)(center + reach + 0.5);
        low = low < 0 ? 0 : low;
        high = high > inputs ? inputs : high;
        for (int in = low; in < high; in++)
            sum += exact[in - low] = weight_at((in - center + 0.5) * inverse, filter);
        int first = w->first[out] = low + taps > inputs ? inputs - taps : low;
        for (int in = low; in < high; in++) {
            double share = sum != 0.0 ? exact[in - low] / sum : exact[in - low];
            w->weights[(size_t)out * taps + in - first] =
                (int32_t)((share < 0 ? -0.5 : 0.5) + share * (1 << BITS));
        }
    }
    free(exact);
    return works;
}

static inline int within(int place, int count) { return place < 0 ? 0 : place >= count ? count - 1 : place; }

static inline uint8_t to_byte(int32_t sum) {
    sum >>= BITS;
    return sum < 0 ? 0 : sum > 255 ? 255 : sum;
}

#ifdef __AVX2__
static inline __m256i eight_at(const uint8_t *bytes) {
    return _mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)bytes));
}

// Four rows at once, and two taps in each step.
static void across_four(const uint8_t *from, int64_t step, uint8_t *to, int width, const Weights *w) {
    const __m256i spread = _mm256_setr_epi32(0, 0, 0, 0, 1, 1, 1, 1), half = _mm256_set1_epi32(HALF);
    const int taps = w->taps;
    for (int x = 0; x < width; x++) {
        const uint8_t *at = from + 4 * w->first[x];
        const int32_t *weights = w->weights + (size_t)x * taps;
        __m256i a = _mm256_setzero_si256(), b = a, c = a, d = a;
        for (int tap = 0; tap < taps; tap += 2, at += 8) {
            __m128i two = _mm_loadl_epi64((const __m128i *)(weights + tap));
            __m256i k = _mm256_permutevar8x32_epi32(_mm256_castsi128_si256(two), spread);
            a = _mm256_add_epi32(a, _mm256_mullo_epi32(k, eight_at(at)));
            b = _mm256_add_epi32(b, _mm256_mullo_epi32(k, eight_at(at + step)));
            c = _mm256_add_epi32(c, _mm256_mullo_epi32(k, eight_at(at + 2 * step)));
            d = _mm256_add_epi32(d, _mm256_mullo_epi32(k, eight_at(at + 3 * step)));
        }
        a = _mm256_add_epi32(_mm256_permute2x128_si256(a, c, 0x20), _mm256_permute2x128_si256(a, c, 0x31));
        b = _mm256_add_epi32(_mm256_permute2x128_si256(b, d, 0x20), _mm256_permute2x128_si256(b, d, 0x31));
        a = _mm256_srai_epi32(_mm256_add_epi32(a, half), BITS);
        b = _mm256_srai_epi32(_mm256_add_epi32(b, half), BITS);
        a = _mm256_packs_epi32(a, b);
        a = _mm256_packus_epi16(a, a);
        int32_t *out = (int32_t *)to + x;
        out[0] = _mm256_extract_epi32(a, 0);
        out[width] = _mm256_extract_epi32(a, 1);
        out[2 * width] = _mm256_extract_epi32(a, 4);
        out[3 * width] = _mm256_extract_epi32(a, 5);
    }
}
#endif

static void across(const uint8_t *from, int64_t step, int rows, int pixel, uint8_t *to, int width,
                   const Weights *w) {
    int y = 0;
#ifdef __AVX2__
    for (; pixel == 4 && w->taps % 2 == 0 && y + 4 <= rows; y += 4)
        across_four(from + y * step, step, to + (size_t)y * width * 4, width, w);
#endif
    for (; y < rows; y++)
        for (int x = 0; x < width; x++)
            for (int band = 0; band < pixel; band++) {
                const uint8_t *at = from + y * step + w->first[x] * pixel + band;
                int32_t sum = HALF;
                for (int tap = 0; tap < w->taps; tap++)
                    sum += at[tap * pixel] * w->weights[(size_t)x * w->taps + tap];
                to[((size_t)y * width + x) * pixel + band] = to_byte(sum);
            }
}

static void down(const uint8_t *from, int64_t step, int bytes, uint8_t *to, int rows, const Weights *w) {
    const int taps = w->taps;
    for (int y = 0; y < rows; y++, to += bytes) {
        const uint8_t *top = from + w->first[y] * step;
        const int32_t *weights = w->weights + (size_t)y * taps;
        int x = 0;
#ifdef __AVX2__
        for (; x + 32 <= bytes; x += 32) {
            __m256i sums[4];
            for (int part = 0; part < 4; part++) sums[part] = _mm256_set1_epi32(HALF);
            for (int tap = 0; tap < taps; tap++) {
                __m256i k = _mm256_set1_epi32(weights[tap]);
                for (int part = 0; part < 4; part++)
                    sums[part] = _mm256_add_epi32(
                        sums[part], _mm256_mullo_epi32(k, eight_at(top + tap * step + x + 8 * part)));
            }
            for (int part = 0; part < 4; part++) sums[part] = _mm256_srai_epi32(sums[part], BITS);
            __m256i packed = _mm256_packus_epi16(_mm256_packs_epi32(sums[0], sums[1]),
                                                 _mm256_packs_epi32(sums[2], sums[3]));
            packed = _mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
            _mm256_storeu_si256((__m256i *)(to + x), packed);
        }
#endif
        for (; x < bytes; x++) {
            int32_t sum = HALF;
            for (int tap = 0; tap < taps; tap++) sum += top[tap * step + x] * weights[tap];
            to[x] = to_byte(sum);
        }
    }
}

// At least one side must change. Returns 0 if memory has run out.
int resize(const uint8_t *from, int64_t step, int width, int height, int pixel, uint8_t *to,
           int new_width, int new_height, int filter, int is_down_first) {
    Weights x = {0}, y = {0};
    size_t between = is_down_first ? (size_t)width * new_height : (size_t)new_width * height;
    uint8_t *middle = malloc(between * pixel);
    int works = middle && weigh(&x, width, new_width, filter) && weigh(&y, height, new_height, filter);
    if (!works) {
    } else if (height == new_height) {
        across(from, step, height, pixel, to, new_width, &x);
    } else if (width == new_width) {
        down(from, step, width * pixel, to, new_height, &y);
    } else if (is_down_first) {
        down(from, step, width * pixel, middle, new_height, &y);
        across(middle, (int64_t)width * pixel, new_height, pixel, to, new_width, &x);
    } else {
        across(from, step, height, pixel, middle, new_width, &x);
        down(middle, (int64_t)new_width * pixel, new_width * pixel, to, new_height, &y);
    }
    free(middle), free(x.first), free(x.weights), free(y.first), free(y.weights);
    return works;
}

enum { BOX_PASSES = 3, MOST_LINES = 13 };

// A box of whole pixels, and a part of one more on each side. Weights add up to 2^24.
typedef struct {
    int reach;  // to those outer pixels
    uint32_t inner, outer;
} Box;

// Three passes of it have the variance of a Gaussian. The mix of float and double decides bits.
static Box box_for(float radius) {
    float variance = radius * radius / BOX_PASSES, length = sqrt(12.0 * variance + 1.0);
    float whole = floor((length - 1.0) / 2.0);
    float part = (2 * whole + 1) * (whole * (whole + 1) - 3 * variance);
    float half = whole + part / (6 * (variance - (whole + 1) * (whole + 1)));
    uint32_t inner = (uint32_t)(1 << 24) / (half * 2 + 1);
    return (Box){(int)half + 1, inner, ((1 << 24) - (2 * (int)half + 1) * inner) / 2};
}

static void mix(const uint8_t **lines, Box box, uint16_t *restrict sums, uint8_t *restrict to, int bytes) {
    const uint8_t *restrict first = lines[0], *restrict second = lines[1], *restrict last = lines[2 * box.reach];
    for (int x = 0; x < bytes; x++) sums[x] = second[x];
    for (int line = 2; line < 2 * box.reach; line += 2) {
        const uint8_t *restrict one = lines[line], *restrict other = lines[line + 1];
        for (int x = 0; x < bytes; x++) sums[x] += one[x] + other[x];
    }
    for (int x = 0; x < bytes; x++)
        to[x] = (sums[x] * box.inner + (uint16_t)(first[x] + last[x]) * box.outer + (1 << 23)) >> 24;
}

// Of pixels of four bytes, with a radius of at most 5. Returns 0 if memory has run out.
int blur(const uint8_t *from, int64_t step, int width, int height, uint8_t *to, float radius) {
    const Box box = box_for(radius);
    const int bytes = 4 * width;
    const uint8_t *lines[MOST_LINES];
    uint8_t *spare = malloc((size_t)bytes * height), *padded = malloc(bytes + 8 * box.reach);
    uint16_t *sums = malloc(bytes * sizeof(uint16_t));
    int works = spare && padded && sums;
    for (int y = 0; works && y < height; y++) {
        uint8_t *row = spare + (size_t)y * bytes;
        for (int line = 0; line <= 2 * box.reach; line++) lines[line] = padded + 4 * line;
        for (int pass = 0; pass < BOX_PASSES; pass++) {
            const uint8_t *source = pass ? row : from + y * step;
            memcpy(padded + 4 * box.reach, source, bytes);
            for (int at = 0; at < box.reach; at++) {
                memcpy(padded + 4 * at, source, 4);
                memcpy(padded + 4 * (box.reach + at) + bytes, source + bytes - 4, 4);
            }
            mix(lines, box, sums, row, bytes);
        }
    }
    for (int pass = 0; works && pass < BOX_PASSES; pass++)
        for (int y = 0; y < height; y++) {
            for (int line = 0; line <= 2 * box.reach; line++)
                lines[line] = (pass % 2 ? to : spare) + (size_t)within(y + line - box.reach, height) * bytes;
            mix(lines, box, sums, (pass % 2 ? spare : to) + (size_t)y * bytes, bytes);
        }
    free(spare), free(padded), free(sums);
    return works;
}

// Copies pixels of three or four bytes into rows of four. Steps may be negative.
void widen(const uint8_t *from, int64_t row_step, int64_t pixel_step, int width, int height, uint32_t *to) {
    for (int y = 0; y < height; y++, from += row_step, to += width) {
        int x = 0;
#ifdef __AVX2__
        const __m128i spread = _mm_setr_epi8(0, 1, 2, -1, 3, 4, 5, -1, 6, 7, 8, -1, 9, 10, 11, -1);
        for (; pixel_step == 3 && x + 6 <= width; x += 4) {
            __m128i four = _mm_shuffle_epi8(_mm_loadu_si128((const __m128i *)(from + 3 * x)), spread);
            _mm_storeu_si128((__m128i *)(to + x), _mm_or_si128(four, _mm_set1_epi32(0xff000000)));
        }
#endif
        for (; x < width; x++) {
            const uint8_t *at = from + x * pixel_step;
            to[x] = at[0] | at[1] << 8 | at[2] << 16 | 0xff000000u;
        }
    }
}

#define LOOK_UP(Value)                                                                   \
    for (int y = 0; y < height; y++)                                                     \
        for (int band = 0; band < bands; band++) {                                       \
            const Value *restrict values = (const Value *)table + 256 * band;            \
            const uint8_t *restrict at = from + y * row_step + band;                     \
            Value *restrict out = (Value *)to + band * band_gap + y * row_gap;           \
            _Pragma("GCC unroll 8")                                                      \
            for (int x = 0; x < width; x++) out[x * pixel_gap] = values[at[x * pixel_step]]; \
        }

// Gives each byte its value from a table of 256 for each band. Steps may be negative.
void look_up(const uint8_t *from, int64_t row_step, int64_t pixel_step, int width, int height,
             int bands, const void *table, int value_bytes, void *to, int is_planar) {
    int64_t pixel_gap = is_planar ? 1 : bands, row_gap = pixel_gap * width;
    int64_t band_gap = is_planar ? (int64_t)width * height : 1;
    if (value_bytes == 4 && is_planar) {
        const int pixel_gap = 1;
        LOOK_UP(uint32_t)
    } else if (value_bytes == 4) {
        LOOK_UP(uint32_t)
    } else if (value_bytes == 2) {
        LOOK_UP(uint16_t)
    } else {
        LOOK_UP(uint8_t)
    }
}

static inline int32_t gray_of(uint32_t pixel) {
    return ((pixel & 255) * 19595 + (pixel >> 8 & 255) * 38470 + (pixel >> 16 & 255) * 7471 + 0x8000) >> 16;
}

int64_t sum_of_grays(const uint32_t *pixels, int64_t count) {
    int64_t sum = 0;
    for (int64_t at = 0; at < count; at++) sum += gray_of(pixels[at]);
    return sum;
}

static inline uint32_t blended(int32_t base, int32_t value, float factor, float bias) {
    int32_t whole = (int32_t)((float)base + factor * (float)(value - base) + bias);
    return whole < 0 ? 0 : whole > 255 ? 255 : whole;
}

// Moves each colour away from `level` by that factor, or from its own gray if `level` is negative.
void blend(const uint32_t *restrict from, uint32_t *restrict to, int64_t count, int level, float factor,
           float bias) {
    for (int64_t at = 0; at < count; at++) {
        uint32_t pixel = from[at];
        int32_t gray = gray_of(pixel), base = level < 0 ? gray : level;
        to[at] = blended(base, pixel & 255, factor, bias) | blended(base, pixel >> 8 & 255, factor, bias) << 8 |
                 blended(base, pixel >> 16 & 255, factor, bias) << 16 | 0xff000000u;
    }
}

// With no branch, which would keep a compiler from vectorising the loop.
static inline int32_t pick(int32_t is_first, int32_t first, int32_t second) {
    return second ^ ((first ^ second) & -is_first);
}

// Goes to HSV bytes, adds `turn` to the hue, and comes back. The mix of float and double decides bits.
void turn_hue(const uint32_t *restrict from, uint32_t *restrict to, int64_t count, int turn) {
    for (int64_t at = 0; at < count; at++) {
        int32_t red = from[at] & 255, green = from[at] >> 8 & 255, blue = from[at] >> 16 & 255;
        int32_t top = red > green ? red : green, low = red > green ? green : red;
        top = top > blue ? top : blue, low = low > blue ? blue : low;
        float range = top - low + (top == low);
        int32_t sector = pick(red == top, 0, pick(green == top, 2, 4));
        int32_t ahead = pick(red == top, blue, pick(green == top, red, green));
        int32_t behind = pick(red == top, green, pick(green == top, blue, red));
        float sixths = (double)sector + (top - ahead) / range - (top - behind) / range;
        double turns = sixths / 6.0 + 1.0;
        int32_t hue = ((int32_t)((float)(turns - (int32_t)turns) * 255.0) + turn) & 255;
        int32_t saturation = (float)(top - low) / (top + !top) * 255.0;

        double place = hue * 6.0 / 255.0;
        int32_t side = place;
        float part = place - side, depth = saturation / 255.0;
        int32_t least = top * (1.0 - depth) + 0.5, falling = top * (1.0 - depth * part) + 0.5;
        int32_t rising = top * (1.0 - depth * (1.0 - part)) + 0.5;
        int32_t middle = pick(side & 1, falling, rising);
        side = pick(side == 6, 0, side);
        red = pick((side == 0) | (side == 5), top, pick((side == 1) | (side == 4), middle, least));
        green = pick((side == 1) | (side == 2), top, pick((side == 0) | (side == 3), middle, least));
        blue = pick((side == 3) | (side == 4), top, pick((side == 2) | (side == 5), middle, least));
        to[at] = red | green << 8 | blue << 16 | 0xff000000u;
    }
}

#ifdef __AVX2__
static inline __m256d bands_at(const uint8_t *row, int x) {
    return _mm256_cvtepi32_pd(_mm_cvtepu8_epi32(_mm_cvtsi32_si128(((const int32_t *)row)[x])));
}

// Between the two values in the middle of `taps`, which is 2 or 4.
static inline __m256d between(const __m256d *v, int taps, double share) {
    if (taps == 2) return v[0] + (v[1] - v[0]) * share;
    __m256d third = v[1] - v[0] - v[2] + v[3], second = 2 * (v[0] - v[1]) + v[2] - v[3];
    return v[1] + share * (v[2] - v[0] + share * (second + share * third));
}

static inline uint32_t sampled(const uint8_t *from, int64_t step, int width, int height, double x,
                               double y, const int taps) {
    int left = floor(x), top = floor(y), before = taps / 2 - 1;
    __m256d rows[4], row[4];
    for (int down = 0; down < taps; down++) {
        const uint8_t *line = from + within(top - before + down, height) * step;
        for (int tap = 0; tap < taps; tap++) row[tap] = bands_at(line, within(left - before + tap, width));
        rows[down] = between(row, taps, x - left);
    }
    __m128i whole = _mm256_cvttpd_epi32(between(rows, taps, y - top));
    whole = _mm_packs_epi32(whole, whole);
    return _mm_cvtsi128_si32(_mm_packus_epi16(whole, whole));
}

// `map` leads from each pixel of `to` into `from`. One that it leads outside stays as it is.
void affine(const uint8_t *from, int64_t step, int width, int height, uint32_t *to, int new_width,
            int new_height, const double *map, int is_cubic) {
    for (int row = 0; row < new_height; row++)
        for (int column = 0; column < new_width; column++, to++) {
            double x = map[0] * (column + 0.5) + map[1] * (row + 0.5) + map[2];
            double y = map[3] * (column + 0.5) + map[4] * (row + 0.5) + map[5];
            if (!(x >= 0 && x < width && y >= 0 && y < height)) continue;
            *to = is_cubic ? sampled(from, step, width, height, x - 0.5, y - 0.5, 4)
                           : sampled(from, step, width, height, x - 0.5, y - 0.5, 2);
        }
}
#endif
