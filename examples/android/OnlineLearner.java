package espalier;

import java.io.IOException;
import java.io.InputStream;
import java.io.Serializable;
import java.math.BigInteger;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.FloatBuffer;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.security.MessageDigest;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Comparator;
import java.util.Iterator;
import java.util.List;
import java.util.Map;
import java.util.Random;
import java.util.Set;
import java.util.UUID;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.function.Function;
import java.util.stream.IntStream;
import java.util.stream.LongStream;
import org.json.JSONArray;
import org.json.JSONObject;

/** Online-SDFT on a bundle, as in its runner.py. Call learn off the main thread: decide does not wait for it. */
public final class OnlineLearner {
    /** Keep it until feedback comes. */
    public record Snapshot(String id, String context, String action, float[] probs) implements Serializable {}

    private record Row(String id, String text, int[] support, float[] target) implements Serializable {
        int label() {
            return support.length == 1 ? support[0] : -1;
        }
    }

    private record Weights(float[] adapter, float[] mean, float[] square, int step) implements Serializable {}

    private record State(String identity, Weights weights, List<Row> rows, int decisions) implements Serializable {}

    private final List<String> actions = new ArrayList<>();
    private final Map<String, float[]> replayed = new ConcurrentHashMap<>();
    private final AtomicInteger decisions = new AtomicInteger();
    private final Random random = new Random();
    private final JSONObject manifest, rule;
    private final Function<String, long[]> tokenizer;
    private final Graphs graphs;
    private final Slots slots;
    private final State first;
    private volatile State state;

    /** The tokenizer reads tokenizer.json, adds no special tokens, and takes any in the text for plain text. */
    public OnlineLearner(Path bundle, Path folder, Function<String, long[]> tokenizer, Graphs graphs)
            throws Exception {
        this.tokenizer = tokenizer;
        this.graphs = graphs;
        manifest = checkedManifest(bundle, 1);
        rule = manifest.getJSONObject("rule");
        JSONArray names = manifest.getJSONArray("actions");
        for (int n = 0; n < names.length(); n++) actions.add(names.getString(n));
        JSONObject probe = manifest.getJSONObject("probe");
        if (!Arrays.equals(prompt(probe.getString("text"), "student"), ids(probe.getJSONArray("ids")).toArray())) {
            throw new IllegalArgumentException("The tokenizer does not give the ids of the manifest's probe.");
        }
        byte[] bytes = Files.readAllBytes(bundle.resolve("adapter.bin"));
        FloatBuffer values = ByteBuffer.wrap(bytes).order(ByteOrder.LITTLE_ENDIAN).asFloatBuffer();
        float[] adapter = new float[values.remaining()], zeros = new float[adapter.length];
        values.get(adapter);
        first = new State(manifest.getString("identity"), new Weights(adapter, zeros, zeros, 0), List.of(), 0);
        slots = new Slots(folder);
        State stored = (State) slots.read();
        state = stored == null ? first : stored;
        if (!state.identity.equals(first.identity)) throw new IOException(folder + " is another model's state.");
        decisions.set(state.decisions);
    }

    public Snapshot decide(String context) throws Exception {
        float[] probs = probs(hidden(context, "student"), state.weights.adapter);
        return new Snapshot(UUID.randomUUID().toString(), context, actions.get(explore(probs)), probs);
    }

    /** `correct` is the right action, or several of which one was. Returns the loss, or null if it did not train. */
    public synchronized Float learn(Snapshot snapshot, Set<String> correct, String outcome) throws Exception {
        int[] support = correct.stream().mapToInt(actions::indexOf).sorted().toArray();
        if (!actions.containsAll(correct)) throw new IllegalArgumentException("The actions are " + actions);
        for (Row row : state.rows) {
            if (row.id.equals(snapshot.id) && Arrays.equals(row.support, support)) return null;
            if (row.id.equals(snapshot.id)) throw new IllegalArgumentException(row.id + " has other feedback.");
        }
        if (support.length == 0 || support.length == actions.size()) return null;
        Row newest = new Row(snapshot.id, snapshot.context, support, target(snapshot, support, outcome));
        int count = state.rows.size();
        List<Row> rows = new ArrayList<>(state.rows.subList(Math.max(0, count + 1 - rule.getInt("rows")), count));
        Weights weights = state.weights;
        float[] loss = {Float.NaN};
        for (int n = 0; n < rule.getInt("steps") && rows.size() + 1 >= rule.getInt("warmup"); n++) {
            weights = step(weights, batch(newest, rows), loss);
        }
        for (float[] values : List.of(weights.adapter, newest.target)) {
            for (float value : values) if (!Float.isFinite(value)) return null;
        }
        rows.add(newest);
        keep(new State(state.identity, weights, rows, decisions.get()));
        return Float.isNaN(loss[0]) ? null : loss[0];
    }

    /** Back to the adapter that was shipped. */
    public synchronized void reset() throws Exception {
        keep(first);
        keep(first); // or the other slot would keep the texts
        decisions.set(0);
    }

    private int explore(float[] probs) {
        int step = decisions.incrementAndGet(), best = 0;
        for (int n = 1; n < probs.length; n++) if (probs[n] > probs[best]) best = n;
        if (random.nextDouble() >= Math.pow(2, (rule.optInt("settle_after", step) - step) / 5.0)) return best;
        boolean mayProbe = !rule.isNull("probe") && probs[best] <= rule.optDouble("probe_below");
        double fading = Math.pow(2, (1 - step) / rule.optDouble("probe_half_life"));
        if (mayProbe && random.nextDouble() < rule.optDouble("probe_weight") * fading) {
            return actions.indexOf(rule.optString("probe"));
        }
        return random.nextDouble() < rule.optDouble("epsilon") ? random.nextInt(probs.length) : best;
    }

    private float[] target(Snapshot snapshot, int[] support, String outcome) throws Exception {
        float[] target = new float[actions.size()], teacher = new float[actions.size()];
        if (support.length > 1) {
            double total = Arrays.stream(support).mapToDouble(n -> snapshot.probs[n] + 1e-30).sum();
            for (int n : support) target[n] = (float) ((snapshot.probs[n] + 1e-30) / total);
            return target;
        }
        double ofTeacher = rule.getDouble("teacher_weight"), ofOwn = rule.getDouble("decision_weight");
        if (ofTeacher > 0) {
            String view = snapshot.context + "\nChosen: " + snapshot.action + "."
                    + (outcome.isEmpty() ? "" : "\nOutcome: " + outcome + ".")
                    + "\nThey wanted " + actions.get(support[0]) + ".";
            teacher = probs(hidden(view, "teacher"), new float[first.weights.adapter.length]);
        }
        for (int n = 0; n < target.length; n++) target[n] = (float) (ofTeacher * teacher[n] + ofOwn * snapshot.probs[n]);
        target[support[0]] += (float) (1 - ofTeacher - ofOwn);
        return target;
    }

    /** The smallest keys are a draw without replacement, by recency within each label. */
    private List<Row> batch(Row newest, List<Row> older) throws Exception {
        double halfLife = rule.optDouble("half_life", Double.POSITIVE_INFINITY);
        double[] keys = new double[older.size()], totals = new double[actions.size() + 1];
        for (int n = 0; n < keys.length; n++) {
            keys[n] = Math.pow(2, -Math.min(500, (keys.length - n) / halfLife));
            totals[older.get(n).label() + 1] += keys[n];
        }
        for (int n = 0; n < keys.length; n++) {
            int label = older.get(n).label();
            double weight = keys[n] / totals[label + 1] * (label < 0 ? rule.getDouble("ambiguous_weight") : 1);
            keys[n] = -Math.log1p(-random.nextDouble()) / weight;
        }
        List<Row> batch = new ArrayList<>(List.of(newest));
        IntStream.range(0, keys.length).boxed().sorted(Comparator.comparingDouble(n -> keys[n]))
                .limit(rule.getInt("batch_size") - 1).forEach(n -> batch.add(older.get(n)));
        return batch;
    }

    private Weights step(Weights old, List<Row> batch, float[] loss) throws Exception {
        float[] gradient = new float[old.adapter.length];
        loss[0] = 0;
        for (Row row : batch) {
            if (!replayed.containsKey(row.id)) replayed.put(row.id, hidden(row.text, "student"));
            float[][] found = graphs.run(
                    "learn", Map.of("hidden", replayed.get(row.id), "adapter", old.adapter, "target", row.target));
            loss[0] += found[0][0] / batch.size();
            for (int n = 0; n < gradient.length; n++) gradient[n] += found[1][n] / batch.size();
        }
        float[][] next = graphs.run("optimise", Map.of(
                "adapter", old.adapter, "gradient", gradient, "mean", old.mean, "square", old.square,
                "step", new float[] {old.step + 1}, "rate", new float[] {(float) rule.getDouble("learning_rate")}));
        return new Weights(next[0], next[1], next[2], old.step + 1);
    }

    private void keep(State next) throws Exception {
        slots.write(next);
        state = next;
        replayed.keySet().removeIf(id -> next.rows.stream().noneMatch(row -> row.id.equals(id)));
    }

    private float[] probs(float[] hidden, float[] adapter) throws Exception {
        return graphs.run("decide", Map.of("hidden", hidden, "adapter", adapter))[0];
    }

    private float[] hidden(String text, String role) throws Exception {
        return graphs.run("trunk", Map.of("ids", prompt(text, role)))[0];
    }

    private long[] prompt(String text, String role) throws Exception {
        JSONArray frame = manifest.getJSONObject("prompts").getJSONArray(role);
        LongStream start = LongStream.concat(ids(frame.getJSONArray(0)), Arrays.stream(tokenizer.apply(text)));
        long[] ids = LongStream.concat(start, ids(frame.getJSONArray(1))).toArray();
        if (ids.length > manifest.getInt("max_tokens")) {
            throw new IllegalArgumentException("The prompt's " + ids.length + " tokens are over max_tokens.");
        }
        return ids;
    }

    static LongStream ids(JSONArray array) {
        return IntStream.range(0, array.length()).mapToLong(array::optLong);
    }

    static JSONObject checkedManifest(Path bundle, int format) throws Exception {
        byte[] text = Files.readAllBytes(bundle.resolve("manifest.json"));
        JSONObject manifest = new JSONObject(new String(text, StandardCharsets.UTF_8));
        if (manifest.getInt("format") != format) {
            throw new IOException(bundle + " has format " + manifest.getInt("format")
                    + ". OnlineLearner reads format 1 (online-sdft), and CaseLearner reads format 2 (cases).");
        }
        JSONObject files = manifest.getJSONObject("files");
        byte[] block = new byte[1 << 20];
        for (Iterator<?> names = files.keys(); names.hasNext(); ) {
            String name = (String) names.next();
            MessageDigest digest = Slots.sha256();
            try (InputStream file = Files.newInputStream(bundle.resolve(name))) {
                for (int size; (size = file.read(block)) > 0; ) digest.update(block, 0, size);
            }
            String found = String.format("%064x", new BigInteger(1, digest.digest()));
            if (!found.equals(files.getJSONObject(name).getString("sha256"))) {
                throw new IOException(name + " has the wrong hash. Copy the bundle again.");
            }
        }
        return manifest;
    }
}
