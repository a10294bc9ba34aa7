import espalier.CaseLearner;
import espalier.OnlineLearner;
import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.Map;
import java.util.Set;
import java.util.stream.IntStream;
import org.json.JSONArray;
import org.json.JSONObject;

/** Runs the learner, and asks the process that started it to tokenise and to run each graph. */
public class Driver {
    static final BufferedReader ANSWERS = new BufferedReader(new InputStreamReader(System.in));

    static JSONArray ask(String kind, Object content) {
        try {
            System.out.println(new JSONArray().put(kind).put(content));
            return new JSONArray(ANSWERS.readLine());
        } catch (Exception error) {
            throw new IllegalStateException(error);
        }
    }

    static JSONObject asJson(Map<String, Object> inputs) throws Exception {
        JSONObject json = new JSONObject();
        for (String name : inputs.keySet()) {
            json.put(name, new JSONArray(Arrays.deepToString(new Object[] {inputs.get(name)})).get(0));
        }
        return json;
    }

    static long[] tokenise(String text) {
        JSONArray ids = ask("tokenise", text);
        return IntStream.range(0, ids.length()).mapToLong(ids::optLong).toArray();
    }

    static float[][] run(String graph, Map<String, Object> inputs) throws Exception {
        JSONArray found = ask(graph, asJson(inputs));
        float[][] outputs = new float[found.length()][];
        for (int n = 0; n < outputs.length; n++) {
            outputs[n] = new float[found.getJSONArray(n).length()];
            for (int m = 0; m < outputs[n].length; m++) outputs[n][m] = (float) found.getJSONArray(n).getDouble(m);
        }
        return outputs;
    }

    /** The learner is opened anew for each lesson. */
    public static void main(String[] paths) throws Exception {
        Path bundle = Path.of(paths[0]), state = Path.of(paths[1]);
        for (JSONArray next; (next = ask("next", 0)).length() > 0; ) {
            Set<String> correct = Set.of(next.getString(1).split(","));
            OnlineLearner.Snapshot snapshot;
            if (Files.exists(bundle.resolve("encode.onnx"))) {
                CaseLearner learner = new CaseLearner(bundle, state, Driver::tokenise, Driver::run);
                learner.learn(snapshot = learner.decide(next.getString(0)), correct);
            } else {
                OnlineLearner learner = new OnlineLearner(bundle, state, Driver::tokenise, Driver::run);
                learner.learn(snapshot = learner.decide(next.getString(0)), correct, "noted");
            }
            ask("decided", new JSONArray().put(snapshot.action()).put(new JSONArray(Arrays.toString(snapshot.probs()))));
        }
    }
}
