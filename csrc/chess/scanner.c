#include "chess/scanner.h"

#define MAX_EXPONENT 30

// A lone carriage return ends a line, too.
static const uint8_t *line_ending(const uint8_t *at, const uint8_t *end) {
    const uint64_t ones = 0x0101010101010101;
    for (; end - at >= 8; at += 8) { // skip eight characters at a time while none is below 14
        uint64_t word = read_u64(at);
        if ((word - 14 * ones) & ~word & 128 * ones)
            break;
    }
    while (at < end && *at != '\n' && *at != '\r')
        at++;
    return at;
}

Scanner take_line(Scanner *text) {
    Scanner line = {text->at, line_ending(text->at, text->end)};
    text->at = line.end;
    take_char(text, '\r');
    take_char(text, '\n');
    if (line.end - line.at >= 3 && !memcmp(line.at, "\xef\xbb\xbf", 3))
        line.at += 3;
    skip_any_of(&line, " \t");
    while (!at_end(&line) && is_any_of(line.end[-1], " \t\x1a")) // DOS ends a file with 0x1a
        line.end--;
    return line;
}

// Append the digits that come next to `value`, and return how many there were.
static ptrdiff_t take_digits(Scanner *s, double *value) {
    const uint8_t *first = s->at;
    for (; is_digit(peek(s)); s->at++)
        *value = 10 * *value + (*s->at - '0');
    return s->at - first;
}

int take_sign(Scanner *s) {
    if (s->end - s->at >= 3 && !memcmp(s->at, "\xe2\x88\x92", 3)) { // the typographic minus
        s->at += 3;
        return -1;
    }
    return !take_char(s, '+') && take_char(s, '-') ? -1 : 1;
}

// strtod would follow the locale, and would read past the end.
bool take_number(Scanner *s, bool decimal_comma, double *number) {
    Scanner rest = *s;
    int sign = take_sign(&rest), exponent = 0;
    double digits = 0;
    ptrdiff_t whole = take_digits(&rest, &digits), decimals = 0;
    bool comma =
        decimal_comma && rest.end - rest.at > 1 && is_digit(rest.at[1]) && take_char(&rest, ',');
    if (comma || take_char(&rest, '.'))
        decimals = take_digits(&rest, &digits);
    if (comma && decimals == 3 && digits >= 1000)
        return false; // 1,234 could be either of two numbers
    if (take_char(&rest, 'e') || take_char(&rest, 'E')) {
        int exponent_sign = take_sign(&rest);
        if (!take_count(&rest, &exponent) || exponent > MAX_EXPONENT)
            return false;
        exponent *= exponent_sign;
    }
    if (!(whole + decimals) || whole + decimals > MAX_EXPONENT)
        return false;
    double scale = 1;
    for (ptrdiff_t power = exponent - decimals; power; power += power < 0 ? 1 : -1)
        scale *= 10;
    *number = sign * (exponent < decimals ? digits / scale : digits * scale);
    *s = rest;
    return true;
}
