#include "ctl/screen.h"

#include <locale.h>
#include <poll.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>
#include <wchar.h>

#include "common/text.h"
#include "ctl/progress.h"

#define ENTER "\033[?1049h\033[?25l" /* The alternate screen, without a cursor. */
#define LEAVE "\033[?25h\033[?1049l"
#define LINE_BYTES 4096

static void terminal_take(const struct screen *screen) {
    struct termios keys = screen->before;
    keys.c_lflag &= ~(tcflag_t)(ICANON | ECHO);
    keys.c_cc[VMIN] = 1;
    keys.c_cc[VSUSP] = _POSIX_VDISABLE; /* It arrives as a key, so that the terminal is restored first. */
    if (screen->has_keys)
        tcsetattr(STDIN_FILENO, TCSANOW, &keys);
    fputs(ENTER, stdout);
}

void screen_close(const struct screen *screen) {
    fputs(LEAVE, stdout);
    fflush(stdout);
    if (screen->has_keys)
        tcsetattr(STDIN_FILENO, TCSAFLUSH, &screen->before);
}

static void on_resize(int number) {
    (void)number; /* Interrupting the wait is enough. */
}

int screen_open(struct screen *screen, struct error *err) {
    const char *term = getenv("TERM");
    if (!isatty(STDOUT_FILENO) || (term && strcmp(term, "dumb") == 0))
        return error_set(err, -ENOTTY,
                         "standard output is not a terminal that can be redrawn; use loaderctl status");
    int rc = interrupt_catch(err);
    if (rc < 0)
        return rc;
    *screen = (struct screen){0};
    screen->has_keys = tcgetattr(STDIN_FILENO, &screen->before) == 0;
    signal(SIGWINCH, on_resize);
    setlocale(LC_CTYPE, "C.UTF-8");
    static char frame[1 << 16];
    setvbuf(stdout, frame, _IOFBF, sizeof frame);
    terminal_take(screen);
    return 0;
}

void screen_frame_begin(struct screen *screen) {
    struct winsize size = {0};
    ioctl(STDOUT_FILENO, TIOCGWINSZ, &size);
    screen->rows = size.ws_row ? size.ws_row : 24;
    screen->columns = size.ws_col ? size.ws_col : 80;
    screen->lines = 0;
}

/* How many bytes of `text` fit in `*columns`, which is lowered by what they take. */
static int text_fit(const char *text, int *columns) {
    mbstate_t state = {0};
    size_t length = strlen(text), at = 0;
    while (at < length) {
        wchar_t character = 0;
        size_t bytes = mbrtowc(&character, text + at, length - at, &state);
        bool known = bytes <= length - at && wcwidth(character) >= 0;
        int width = known ? wcwidth(character) : 1;
        if (width > *columns)
            break;
        *columns -= width;
        at += bytes <= length - at ? bytes : 1;
    }
    return (int)at;
}

static void row_draw(const struct screen *screen, int row, enum screen_style style, const char *raw) {
    static const char *const styles[] = {
        [SCREEN_PLAIN] = "0", [SCREEN_BOLD] = "1", [SCREEN_HEADING] = "7", [SCREEN_WARNING] = "33"};
    char line[LINE_BYTES];
    int spare = screen->columns;
    int bytes = text_fit(text_escape(line, sizeof line, raw), &spare);
    printf("\033[%d;1H\033[K\033[%sm%.*s%*s\033[0m", row, styles[style], bytes, line,
           style == SCREEN_HEADING ? spare : 0, "");
}

void screen_line(struct screen *screen, enum screen_style style, const char *format, ...) {
    if (++screen->lines >= screen->rows)
        return;
    char raw[LINE_BYTES];
    va_list values;
    va_start(values, format);
    vsnprintf(raw, sizeof raw, format, values);
    va_end(values);
    row_draw(screen, screen->lines, style, raw);
}

void screen_paragraph(struct screen *screen, enum screen_style style, int indent, const char *text) {
    while (*text) {
        int columns = screen->columns - indent;
        int bytes = text_fit(text, &columns);
        if (bytes == 0)
            return;
        const char *space = text[bytes] ? memrchr(text + 1, ' ', (size_t)bytes) : NULL;
        if (space)
            bytes = (int)(space - text);
        screen_line(screen, style, "%*s%.*s", indent, "", bytes, text);
        text += bytes + (space != NULL);
    }
}

bool screen_frame_show(struct screen *screen, int timeout_ms) {
    char footer[64] = "q quits";
    if (screen->lines < screen->rows)
        printf("\033[%d;1H\033[J", screen->lines + 1);
    else
        snprintf(footer, sizeof footer, "q quits; %d more lines do not fit",
                 screen->lines + 1 - screen->rows);
    row_draw(screen, screen->rows, SCREEN_PLAIN, footer);
    if (fflush(stdout) != 0 || interrupt_signal())
        return false;

    struct pollfd keyboard = {.fd = screen->has_keys ? STDIN_FILENO : -1, .events = POLLIN};
    cc_t key = 0;
    if (poll(&keyboard, 1, timeout_ms) == 1 && read(STDIN_FILENO, &key, 1) != 1)
        return false;
    if (key && key == screen->before.c_cc[VSUSP]) {
        screen_close(screen);
        raise(SIGTSTP);
        terminal_take(screen);
    }
    return key != 'q' && !interrupt_signal();
}
