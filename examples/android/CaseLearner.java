package espalier;

import java.io.IOException;
import java.io.Serializable;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.BitSet;
import java.util.Comparator;
import java.util.HashMap;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import java.util.Random;
import java.util.Set;
import java.util.UUID;
import java.util.function.Function;
import java.util.function.IntToDoubleFunction;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import java.util.stream.IntStream;
import java.util.stream.LongStream;
import java.util.zip.CRC32;
import org.json.JSONArray;
import org.json.JSONObject;

/** The rule `cases` on a bundle, as in its runner.py. Call learn off the main thread: decide does not wait for it. */
public final class CaseLearner {
    private static final int WORD_BITS = 2048, MAX_NUMBERS = 16;
    private static final Pattern NAMED_NUMBER = Pattern.compile("(?<![\\p{L}\\p{N}_])([\\p{L}_][\\p{L}\\p{N}_]*)[\"']?"
            + "(?:[:=] ?| )[$\u20ac\u00a3]?(-?(?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+)(?:\\.[0-9]+)?)");

    private record Text(float[] vector, BitSet words, Map<Long, Double> numbers) implements Serializable {}

    /** It came `age` lessons before the newest. */
    private record Row(String id, Text text, BitSet support, double[] weights, long age) implements Serializable {}

    /** `sums` has each action's messages, and then all of them. */
    private record State(String identity, List<Row> rows, double[][] sums, double lessons, double scale, double evidence)
            implements Serializable {}

    private final List<String> actions = new ArrayList<>();
    private final Random random = new Random();
    private final JSONObject manifest, rule, constants;
    private final Function<String, long[]> tokenizer;
    private final Graphs graphs;
    private final Slots slots;
    private final double[][] descriptions;
    private final State first;
    private volatile State state;

    /** The tokenizer reads tokenizer.json, adds no special tokens, and takes any in the text for plain text. */
    public CaseLearner(Path bundle, Path folder, Function<String, long[]> tokenizer, Graphs graphs) throws Exception {
        this.tokenizer = tokenizer;
        this.graphs = graphs;
        manifest = OnlineLearner.checkedManifest(bundle, 2);
        rule = manifest.getJSONObject("rule");
        constants = manifest.getJSONObject("constants");
        JSONArray names = manifest.getJSONArray("actions");
        for (int n = 0; n < names.length(); n++) actions.add(names.getString(n));
        JSONObject probe = manifest.getJSONObject("probe");
        if (!Arrays.equals(tokenizer.apply(probe.getString("text")), OnlineLearner.ids(probe.getJSONArray("ids")).toArray())) {
            throw new IllegalArgumentException("The tokenizer does not give the ids of the manifest's probe.");
        }
        Map<String, ByteBuffer> start = arrays(bundle);
        int count = actions.size(), width = start.get("descriptions").remaining() / 4 / count;
        descriptions = new double[count][];
        double[][] sums = new double[count + 1][];
        Arrays.setAll(descriptions, n -> each(width, m -> start.get("descriptions").getFloat()));
        Arrays.setAll(sums, n -> each(width, m -> start.get("sums").getFloat()));
        List<Row> rows = new ArrayList<>();
        while (start.get("ages").hasRemaining()) rows.add(nextRow(start, width));
        first = new State(manifest.getString("identity"), rows, sums, start.get("lessons").getDouble(),
                start.get("scale").getDouble(), start.get("evidence").getDouble());
        slots = new Slots(folder);
        Object stored = slots.read();
        if (stored != null && !(stored instanceof State own && own.identity.equals(first.identity))) {
            throw new IOException(folder + " is another model's state.");
        }
        state = stored == null ? first : (State) stored;
    }

    public OnlineLearner.Snapshot decide(String context) throws Exception {
        State now = state;
        Text text = read(context);
        double[] probs = softmax(logits(now, text, kernel(text, now.rows)), null);
        float[] shown = new float[probs.length];
        for (int n = 0; n < shown.length; n++) shown[n] = (float) probs[n];
        return new OnlineLearner.Snapshot(UUID.randomUUID().toString(), context, actions.get(explore(probs)), shown);
    }

    /** `correct` is the right action, or several of which one was. Returns whether it learned. */
    public synchronized boolean learn(OnlineLearner.Snapshot snapshot, Set<String> correct) throws Exception {
        if (!actions.containsAll(correct)) throw new IllegalArgumentException("The actions are " + actions);
        BitSet support = new BitSet();
        correct.forEach(name -> support.set(actions.indexOf(name)));
        for (Row row : state.rows) {
            if (row.id.equals(snapshot.id()) && row.support.equals(support)) return false;
            if (row.id.equals(snapshot.id())) throw new IllegalArgumentException(row.id + " has other feedback.");
        }
        if (support.isEmpty() || support.cardinality() == actions.size()) return false;
        State next = learned(state, new Row(snapshot.id(), read(snapshot.context()), support, new double[actions.size()], 0));
        if (!Double.isFinite(next.scale)) return false;
        slots.write(next);
        state = next;
        return true;
    }

    /** Back to the cases that were shipped. */
    public synchronized void reset() throws Exception {
        slots.write(first);
        slots.write(first); // or the other slot would keep the cases
        state = first;
    }

    private int explore(double[] probs) {
        if (random.nextDouble() < rule.optDouble("epsilon")) return random.nextInt(probs.length);
        int probe = rule.isNull("probe") ? -1 : actions.indexOf(rule.optString("probe"));
        // The largest of these, with Gumbel noise, is a draw at the temperature.
        double[] keys = each(probs.length, n -> Math.log(probs[n]) + (n == probe ? 1 : 0)
                - rule.optDouble("temperature") * Math.log(-Math.log(Math.max(1e-300, random.nextDouble()))));
        return IntStream.range(0, keys.length).reduce((a, b) -> keys[b] > keys[a] ? b : a).getAsInt();
    }

    private State learned(State old, Row newest) {
        double fading = fading(1);
        double[] logits = logits(old, newest.text, kernel(newest.text, old.rows)), cosines = cosines(old, newest.text);
        double[] probs = softmax(logits, null), wanted = softmax(logits, newest.support);
        double mean = dot(probs, cosines);
        double evidence = old.evidence * fading + dot(probs, each(probs.length, n -> Math.pow(cosines[n] - mean, 2)));
        double step = (dot(wanted, cosines) - mean) / (Math.pow(constants.optDouble("scale_deviation"), -2) + evidence);
        double[][] sums = new double[old.sums.length][];
        Arrays.setAll(sums, n -> {
            boolean counts = n == actions.size() || (newest.support.get(n) && newest.support.cardinality() == 1);
            return each(old.sums[n].length, m -> old.sums[n][m] * fading + (counts ? newest.text.vector[m] : 0));
        });
        List<Row> rows = new ArrayList<>();
        for (Row row : old.rows) rows.add(new Row(row.id, row.text, row.support, row.weights, row.age + 1));
        rows.add(newest);
        State next = new State(old.identity, rows, sums, old.lessons * fading + 1, Math.max(0, old.scale + step), evidence);
        fit(next);
        while (rows.size() > rule.optInt("rows")) {
            double[] worth = each(rows.size(), n -> Arrays.stream(rows.get(n).weights).map(Math::abs).sum() * fading(rows.get(n).age));
            rows.remove(IntStream.range(0, worth.length).reduce((a, b) -> worth[b] < worth[a] ? b : a).getAsInt());
        }
        return next;
    }

    /** Moves the weights of the newest case and its neighbours towards their optimum. */
    private void fit(State next) {
        List<Row> rows = next.rows;
        int last = rows.size() - 1, count = actions.size();
        double[] alike = kernel(rows.get(last).text, rows);
        alike[last] = Double.POSITIVE_INFINITY;
        int[] near = IntStream.rangeClosed(0, last).mapToObj(n -> last - n).sorted(Comparator.comparingDouble(n -> -alike[n]))
                .limit(constants.optInt("neighbours")).mapToInt(n -> n).toArray();
        double[][] kernel = new double[near.length][], logits = kernel.clone(), own = kernel.clone();
        double[][] gaps = kernel.clone(), bounds = kernel.clone(), steps = kernel.clone();
        for (int i = 0; i < near.length; i++) {
            double[] all = kernel(rows.get(near[i]).text, rows);
            kernel[i] = each(near.length, j -> all[near[j]]);
            logits[i] = logits(next, rows.get(near[i]).text, all);
            own[i] = rows.get(near[i]).weights.clone();
        }
        for (int sweep = 0; sweep < constants.optInt("sweeps"); sweep++) {
            for (int i = 0; i < near.length; i++) {
                double[] probs = softmax(logits[i], null), wanted = softmax(logits[i], rows.get(near[i]).support), was = own[i];
                double[] gap = gaps[i] = each(count, n -> wanted[n] - probs[n] - was[n]);
                bounds[i] = each(count, n -> 2 * probs[n] * (1 - probs[n]) + Math.abs(gap[n]));
            }
            Arrays.setAll(steps, i -> each(count, n -> gaps[i][n] / (1 + dot(kernel[i], each(near.length, j -> bounds[j][n])))));
            Arrays.setAll(own, i -> each(count, n -> own[i][n] + steps[i][n]));
            Arrays.setAll(logits, i -> each(count, n -> logits[i][n] + dot(kernel[i], each(near.length, j -> steps[j][n]))));
        }
        for (int i = 0; i < near.length; i++) {
            Row row = rows.get(near[i]);
            rows.set(near[i], new Row(row.id, row.text, row.support, own[i], row.age));
        }
    }

    private double[] logits(State now, Text text, double[] kernel) {
        double[] cosines = cosines(now, text), logits = each(cosines.length, n -> now.scale * cosines[n]);
        for (int i = 0; i < kernel.length; i++) {
            for (int n = 0; n < logits.length; n++) logits[n] += kernel[i] * now.rows.get(i).weights[n];
        }
        return logits;
    }

    private double[] cosines(State now, Text text) {
        double described = rule.optDouble("description_weight"), learned = rule.optDouble("prototype_weight");
        double typical = constants.optDouble("typical_weight") / (now.lessons + 2);
        double[] vector = each(text.vector.length, m -> text.vector[m]), all = now.sums[actions.size()];
        return each(actions.size(), n -> dot(vector, unit(each(vector.length,
                m -> described * (descriptions[n][m] + typical * all[m]) + learned * now.sums[n][m]))));
    }

    private double[] kernel(Text text, List<Row> rows) {
        double share = rule.optDouble("word_share"), sharpness = constants.optDouble("sharpness");
        double width = constants.optDouble("rank_width"), ofNumbers = rule.optDouble("number_weight");
        double ofCases = rule.optDouble("case_weight");
        Map<Long, double[]> known = new HashMap<>();
        for (long name : text.numbers.keySet()) {
            known.put(name, rows.stream().map(row -> row.text.numbers.get(name)).filter(one -> one != null)
                    .mapToDouble(one -> one).sorted().toArray());
        }
        return each(rows.size(), i -> {
            Text other = rows.get(i).text;
            BitSet shared = (BitSet) text.words.clone();
            shared.and(other.words);
            double words = shared.cardinality() / Math.sqrt(Math.max(1, text.words.cardinality() * other.words.cardinality()));
            double cosine = 0, near = 0;
            for (int m = 0; m < text.vector.length; m++) cosine += text.vector[m] * other.vector[m];
            for (long name : known.keySet()) {
                if (!other.numbers.containsKey(name)) continue;
                double gap = rank(known.get(name), text.numbers.get(name)) - rank(known.get(name), other.numbers.get(name));
                near += Math.exp(-Math.pow(gap / width, 2) / 2) / Math.sqrt(text.numbers.size() * other.numbers.size());
            }
            return ofCases * (Math.exp(sharpness * ((1 - share) * cosine + share * words - 1)) + ofNumbers * near);
        });
    }

    private Text read(String context) throws Exception {
        long[] ids = tokenizer.apply(context);
        if (ids.length > manifest.getInt("max_tokens")) {
            throw new IllegalArgumentException("The text's " + ids.length + " tokens are over max_tokens.");
        }
        int window = manifest.getInt("window"), parts = Math.max(1, (ids.length + window - 1) / window);
        JSONArray frame = manifest.getJSONArray("frame");
        double[] sum = new double[descriptions[0].length];
        for (int part = 0, from = 0; part < parts; part++) {
            int to = from + ids.length / parts + (part < ids.length % parts ? 1 : 0);
            LongStream start = LongStream.concat(OnlineLearner.ids(frame.getJSONArray(0)), Arrays.stream(ids, from, to));
            long[] framed = LongStream.concat(start, OnlineLearner.ids(frame.getJSONArray(1))).toArray();
            float[] found = graphs.run("encode", Map.of("ids", framed))[0];
            double[] own = unit(each(found.length, m -> found[m]));
            Arrays.setAll(sum, m -> sum[m] + own[m]);
            from = to;
        }
        double[] mean = unit(sum);
        Text text = new Text(new float[sum.length], new BitSet(), new HashMap<>());
        for (int m = 0; m < mean.length; m++) text.vector[m] = (float) mean[m];
        for (long id : ids) text.words.set((int) (id % WORD_BITS));
        for (Matcher found = NAMED_NUMBER.matcher(context); found.find() && text.numbers.size() < MAX_NUMBERS; ) {
            CRC32 name = new CRC32();
            name.update(found.group(1).toLowerCase(Locale.ROOT).getBytes(StandardCharsets.UTF_8));
            text.numbers.putIfAbsent(name.getValue() + 1, Double.parseDouble(found.group(2).replace(",", "")));
        }
        return text;
    }

    /** Those of start.bin, by name. */
    private Map<String, ByteBuffer> arrays(Path bundle) throws Exception {
        byte[] bytes = Files.readAllBytes(bundle.resolve("start.bin"));
        Map<String, ByteBuffer> found = new HashMap<>();
        JSONArray listed = manifest.getJSONArray("start");
        for (int n = 0, from = 0; n < listed.length(); n++) {
            JSONObject one = listed.getJSONObject(n);
            long each = Long.parseLong(one.getString("type").substring(2));
            int size = (int) OnlineLearner.ids(one.getJSONArray("shape")).reduce(each, (a, b) -> a * b);
            found.put(one.getString("name"), ByteBuffer.wrap(bytes, from, size).order(ByteOrder.LITTLE_ENDIAN));
            from += size;
        }
        return found;
    }

    private Row nextRow(Map<String, ByteBuffer> start, int width) {
        byte[] words = new byte[WORD_BITS / 8];
        start.get("words").get(words);
        Text text = new Text(new float[width], BitSet.valueOf(words), new HashMap<>());
        for (int m = 0; m < width; m++) text.vector[m] = start.get("vectors").getFloat();
        for (int m = 0; m < MAX_NUMBERS; m++) text.numbers.put(start.get("names").getLong(), start.get("numbers").getDouble());
        text.numbers.remove(0L);
        BitSet support = new BitSet();
        for (int n = 0; n < actions.size(); n++) support.set(n, start.get("supports").get() != 0);
        return new Row("", text, support, each(actions.size(), n -> start.get("weights").getFloat()), start.get("ages").getLong());
    }

    private double fading(long lessons) {
        return Math.pow(0.5, lessons / rule.optDouble("half_life"));
    }

    /** From 0 to 1, with equal values counted half. */
    private static double rank(double[] sorted, double value) {
        return (below(sorted, value) + below(sorted, Math.nextUp(value))) / (2.0 * sorted.length);
    }

    private static int below(double[] sorted, double value) {
        int low = 0;
        for (int high = sorted.length; low < high; ) {
            int middle = (low + high) / 2;
            if (sorted[middle] < value) low = middle + 1;
            else high = middle;
        }
        return low;
    }

    /** Over the `support`, or over all actions if that is null. */
    private static double[] softmax(double[] logits, BitSet support) {
        double[] kept = each(logits.length, n -> support == null || support.get(n) ? logits[n] : Double.NEGATIVE_INFINITY);
        double most = Arrays.stream(kept).max().getAsDouble(), total = Arrays.stream(kept).map(one -> Math.exp(one - most)).sum();
        return each(kept.length, n -> Math.exp(kept[n] - most) / total);
    }

    private static double[] unit(double[] vector) {
        double length = Math.max(1e-12, Math.sqrt(dot(vector, vector)));
        return each(vector.length, m -> vector[m] / length);
    }

    private static double dot(double[] first, double[] second) {
        double sum = 0;
        for (int n = 0; n < first.length; n++) sum += first[n] * second[n];
        return sum;
    }

    private static double[] each(int count, IntToDoubleFunction value) {
        double[] values = new double[count];
        Arrays.setAll(values, value);
        return values;
    }
}
